// The host side of every CUDA kernel: from XLA's call to a checked launch on XLA's stream.
#ifndef FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_
#define FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_

#include <cuda_runtime.h>

#include <cstdint>
#include <string>

#include "flaxlap/_src/kernels/runtime/operands.h"

namespace flaxlap::cuda {

// What every device from sm_80 on gives a block. Staying within it makes one choice of kernel fit all.
inline constexpr int kMaxSharedBytes = 99 * 1024;

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes;
};

template <class... Args>
ffi::Error Launch(void (*kernel)(Args...), Grid grid, cudaStream_t stream, Args... args) {
  cudaError_t status = grid.blocks <= INT32_MAX ? cudaSuccess : cudaErrorInvalidConfiguration;
  if (status == cudaSuccess && grid.shared_bytes > 48 * 1024) {
    // Always the same value, so that concurrent launches cannot lower each other's limit.
    status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes);
  }
  if (status == cudaSuccess) {
    cudaLaunchConfig_t config = {};
    config.gridDim.x = static_cast<unsigned>(grid.blocks);
    config.blockDim.x = grid.threads;
    config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream;
    status = cudaLaunchKernelEx(&config, kernel, args...);
  }
  if (status == cudaSuccess) return ffi::Error::Success();
  return ffi::Error::Internal(std::string("flaxlap: a CUDA kernel could not be launched: ") +
                              cudaGetErrorString(status) + ". kernels=\"xla\" runs without it.");
}

// For a shape that the op's `accepts` declines.
inline ffi::Error TooLarge(const char* what) {
  return ffi::Error::InvalidArgument(std::string("flaxlap: too many ") + what + " for the CUDA kernel");
}

template <template <class> class Call, class T, class Run>
ffi::Error ReadAndRun(const char* op, ffi::RemainingArgs args, ffi::RemainingRets results,
                      std::string_view names, Run run) {
  Reader<T> in(op, args, results, names, Call<T>::kFirstResultRank);
  Call<T> call;
  call.Read(in);
  ffi::Error error = in.error();
  return error.failure() ? error : run(call);
}

}  // namespace flaxlap::cuda

// Exports flaxlap_<op>, which reads a Call<float> or Call<double> and returns run(call, stream).
#define FLAXLAP_CUDA_HANDLER(op, Call, run)                                                          \
  static xla::ffi::Error Handle_##op(cudaStream_t stream, xla::ffi::RemainingArgs args,              \
                                     xla::ffi::RemainingRets results, std::string_view names) {      \
    auto on_stream = [stream](const auto& call) { return run(call, stream); };                       \
    return flaxlap::IsDouble(results)                                                                \
               ? flaxlap::cuda::ReadAndRun<Call, double>(#op, args, results, names, on_stream)       \
               : flaxlap::cuda::ReadAndRun<Call, float>(#op, args, results, names, on_stream);       \
  }                                                                                                  \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* flaxlap_##op(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(flaxlap_##op, Handle_##op,                                           \
                                xla::ffi::Ffi::Bind()                                                \
                                    .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()                   \
                                    .RemainingArgs()                                                 \
                                    .RemainingRets()                                                 \
                                    .Attr<std::string_view>("operands"),                             \
                                {xla::ffi::Traits::kCmdBufferCompatible})

#endif  // FLAXLAP_KERNELS_CUDA_LAUNCH_CUH_
