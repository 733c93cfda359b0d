// The host side of every GPU kernel: from XLA's call to a checked launch on XLA's stream.
#ifndef FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_
#define FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_

#include <algorithm>
#include <cstdint>
#include <string>

#include "flaxlap/_src/kernels/runtime/cuda/vendor.cuh"
#include "flaxlap/_src/kernels/runtime/operands.h"

namespace flaxlap::cuda {

// Every NVIDIA device from sm_80 on gives a block this much shared memory, so one plan fits them all.
inline constexpr int kMaxSharedBytes = 99 * 1024;

// Where a call runs.
struct Device {
  Stream stream;
  int lanes = 0, shared_bytes = 0;

  Status Describe() {
    int id;
    Status status = FLAXLAP_GPU(GetDevice)(&id);
    if (!status) status = FLAXLAP_GPU(DeviceGetAttribute)(&lanes, kLanesAttribute, id);
    if (!status) status = FLAXLAP_GPU(DeviceGetAttribute)(&shared_bytes, kSharedBytesAttribute, id);
    shared_bytes = std::min(shared_bytes, kMaxSharedBytes);
    return status;
  }
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

inline ffi::Error Checked(Status status) {
  if (!status) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("flaxlap: a GPU kernel could not be launched: ") +
                              FLAXLAP_GPU(GetErrorString)(status) + ". kernels=\"xla\" runs without it.");
}

template <class... Args>
ffi::Error Launch(void (*kernel)(Args...), Grid grid, const Device& device, Args... args) {
  if (grid.blocks > INT32_MAX) return Checked(FLAXLAP_GPU(ErrorInvalidConfiguration));
  return Checked(Start(kernel, grid.blocks, grid.threads, grid.shared_bytes, device.shared_bytes,
                       device.stream, args...));
}

// Returns the error for a shape that the op's `accepts` should have declined.
inline ffi::Error TooLarge(const char* what) {
  return ffi::Error::InvalidArgument(std::string("flaxlap: too many ") + what +
                                     " for this GPU's kernel. kernels=\"xla\" runs without it.");
}

template <template <class> class Call, class T, class Run>
ffi::Error ReadAndRun(const char* op, ffi::RemainingArgs args, ffi::RemainingRets results,
                      std::string_view names, Device device, Run run) {
  Reader<T> in(op, args, results, names, Call<T>::kFirstResultRank);
  Call<T> call;
  call.Read(in);
  ffi::Error error = in.error();
  if (error.success()) error = Checked(device.Describe());
  return error.failure() ? error : run(call, device);
}

}  // namespace flaxlap::cuda

// Exports flaxlap_<op>, which reads a Call<float> or Call<double> and returns run(call, device).
#define FLAXLAP_CUDA_HANDLER(op, Call, run)                                                          \
  static xla::ffi::Error Handle_##op(flaxlap::cuda::Stream stream, xla::ffi::RemainingArgs args,     \
                                     xla::ffi::RemainingRets results, std::string_view names) {      \
    auto typed = [](const auto& call, const auto& device) { return run(call, device); };             \
    return flaxlap::IsDouble(results)                                                                \
               ? flaxlap::cuda::ReadAndRun<Call, double>(#op, args, results, names, {stream}, typed) \
               : flaxlap::cuda::ReadAndRun<Call, float>(#op, args, results, names, {stream}, typed); \
  }                                                                                                  \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* flaxlap_##op(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(flaxlap_##op, Handle_##op,                                           \
                                xla::ffi::Ffi::Bind()                                                \
                                    .Ctx<xla::ffi::PlatformStream<flaxlap::cuda::Stream>>()          \
                                    .RemainingArgs()                                                 \
                                    .RemainingRets()                                                 \
                                    .Attr<std::string_view>("operands"),                             \
                                {xla::ffi::Traits::kCmdBufferCompatible})

#endif  // FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_
