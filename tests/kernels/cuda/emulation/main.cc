// Makes one call of a CUDA handler as XLA would, with the kernel running on the host.
//
// Usage: main OP NAMES LANES SHARED_KIB. Standard input holds 64-bit integers: the numbers of operands and of
// results, and for each buffer its item size (negative for integers), rank and dimensions, an operand's being
// followed by its bytes. The results' bytes go to standard output.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "flaxlap/_src/kernels/attention/cuda.cu"
#include "flaxlap/_src/kernels/elementwise/cuda.cu"
#include "flaxlap/_src/kernels/norm/cuda.cu"
#include "flaxlap/_src/kernels/slogdet/cuda.cu"
#include "flaxlap/_src/kernels/traces/cuda.cu"
#include "tests/kernels/cuda/emulation/planted.h"

namespace {

[[noreturn]] void Fail(const char* message) {
  std::fprintf(stderr, "%s\n", message);
  std::_Exit(2);
}

void Read(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) Fail("the input ends early");
}

int64_t ReadInteger() {
  int64_t value;
  Read(&value, sizeof value);
  return value;
}

// Has the exact size, so that ASan sees an overrun, and starts as NaN, so that an unwritten item shows.
struct Array {
  explicit Array(bool is_operand) {
    const int64_t item = ReadInteger();
    dims.resize(ReadInteger());
    int64_t size = std::abs(item);
    for (int64_t& dim : dims) size *= dim = ReadInteger();
    bytes.assign(size, 0xff);
    if (is_operand) Read(bytes.data(), size);
    buffer.dtype = item == 1    ? XLA_FFI_DataType_PRED
                   : item == -4 ? XLA_FFI_DataType_S32
                   : item == 4  ? XLA_FFI_DataType_F32
                                : XLA_FFI_DataType_F64;
    buffer.data = bytes.data(), buffer.rank = dims.size(), buffer.dims = dims.data();
  }

  std::vector<int64_t> dims;
  std::vector<unsigned char> bytes;
  XLA_FFI_Buffer buffer = {XLA_FFI_Buffer_STRUCT_SIZE};
};

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, XLA_FFI_Handler*> handlers = {
      {"attention", flaxlap_attention},   {"elementwise", flaxlap_elementwise},
      {"layer_norm", flaxlap_layer_norm}, {"rms_norm", flaxlap_rms_norm},
      {"slogdet", flaxlap_slogdet},       {"planted", flaxlap_planted},
      {"traces", flaxlap_traces}};
  if (argc != 5 || !handlers.count(argv[1])) Fail("usage: main OP NAMES LANES SHARED_KIB");
  emulation::lanes = std::atoi(argv[3]), emulation::most_shared_bytes = 1024 * std::atoi(argv[4]);

  const int64_t operands = ReadInteger(), results = ReadInteger();
  std::deque<Array> arrays;
  std::vector<void*> buffers;
  for (int64_t i = 0; i < operands + results; ++i)
    buffers.push_back(&arrays.emplace_back(i < operands).buffer);

  XLA_FFI_Api api = {XLA_FFI_Api_STRUCT_SIZE};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) -> XLA_FFI_Error* { Fail(args->message); };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = args;  // anything but the default stream, which the emulation rejects
    return nullptr;
  };
  std::vector<XLA_FFI_ArgType> operand_types(operands, XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> result_types(results, XLA_FFI_RetType_BUFFER);
  XLA_FFI_AttrType attribute_type = XLA_FFI_AttrType_STRING;
  XLA_FFI_ByteSpan name = {"operands", 8}, *names = &name;
  XLA_FFI_ByteSpan attribute = {argv[2], std::strlen(argv[2])};
  void* attributes = &attribute;

  XLA_FFI_CallFrame frame = {XLA_FFI_CallFrame_STRUCT_SIZE};
  frame.api = &api;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, operands, operand_types.data(), buffers.data()};
  frame.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, results, result_types.data(), buffers.data() + operands};
  frame.attrs = {XLA_FFI_Attrs_STRUCT_SIZE, nullptr, 1, &attribute_type, &names, &attributes};
  handlers.at(argv[1])(&frame);

  for (int64_t i = operands; i < operands + results; ++i) {
    std::fwrite(arrays[i].bytes.data(), 1, arrays[i].bytes.size(), stdout);
  }
}
