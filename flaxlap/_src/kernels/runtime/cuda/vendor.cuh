// All that differs between CUDA and HIP. The rest of the kernels' source serves both.
#ifndef FLAXLAP_KERNELS_CUDA_VENDOR_CUH_
#define FLAXLAP_KERNELS_CUDA_VENDOR_CUH_

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define FLAXLAP_GPU(name) hip##name
// On AMD the second launch bound counts waves and not blocks, so it is left out.
#define FLAXLAP_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
#else
#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>
#define FLAXLAP_GPU(name) cuda##name
// The kernels' bounds on blocks were chosen for Ampere and Hopper, and would spill registers elsewhere.
#if __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ <= 900
#define FLAXLAP_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, blocks)
#else
#define FLAXLAP_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads, 1)
#endif
#endif

#include <cstddef>

namespace flaxlap::cuda {

using Status = FLAXLAP_GPU(Error_t);
using Stream = FLAXLAP_GPU(Stream_t);

inline constexpr int kFewestLanes = 32;  // A warp has so many lanes, or 64 on some AMD devices.

#ifdef __HIP__

inline constexpr auto kLanesAttribute = hipDeviceAttributeWarpSize;
inline constexpr auto kSharedBytesAttribute = hipDeviceAttributeMaxSharedMemoryPerBlock;

__device__ __forceinline__ int Lanes() { return warpSize; }

template <class T>
__device__ __forceinline__ T FromOtherLane(T x, int bits) {
  return __shfl_xor(x, bits);
}

__device__ __forceinline__ void SyncWarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <int kCount, class T>
__device__ __forceinline__ void StartCopy(T* to, const T* from) {
  struct alignas(kCount * sizeof(T)) Items {
    T items[kCount];
  };
  *reinterpret_cast<Items*>(to) = *reinterpret_cast<const Items*>(from);
}

__device__ __forceinline__ void AwaitOwnCopies() {}

template <class... Args>
Status Start(void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, int, Stream stream,
             Args... args) {
  void* addresses[] = {&args...};
  return hipLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, addresses, shared_bytes,
                         stream);
}

#else

inline constexpr auto kLanesAttribute = cudaDevAttrWarpSize;
inline constexpr auto kSharedBytesAttribute = cudaDevAttrMaxSharedMemoryPerBlockOptin;

__device__ __forceinline__ int Lanes() {
#ifdef __CUDACC__
  return 32;  // Unlike warpSize, this is a constant.
#else
  return warpSize;
#endif
}

// Returns the x of the lane whose number differs in `bits`. The whole warp must call it.
template <class T>
__device__ __forceinline__ T FromOtherLane(T x, int bits) {
  return __shfl_xor_sync(0xffffffff, x, bits);
}

__device__ __forceinline__ void SyncWarp() { __syncwarp(); }

// Starts a copy of kCount items to shared memory.
template <int kCount, class T>
__device__ __forceinline__ void StartCopy(T* to, const T* from) {
  __pipeline_memcpy_async(to, from, kCount * sizeof(T));
}

__device__ __forceinline__ void AwaitOwnCopies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

template <class... Args>
Status Start(void (*kernel)(Args...), unsigned blocks, int threads, int shared_bytes, int most_shared_bytes,
             Stream stream, Args... args) {
  if (shared_bytes > 48 * 1024) {
    // The limit is always the same value, so that concurrent launches cannot lower each other's limit.
    const Status status =
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes);
    if (status != cudaSuccess) return status;
  }
  cudaLaunchConfig_t config = {};
  config.gridDim.x = blocks;
  config.blockDim.x = threads;
  config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, args...);
}

#endif

}  // namespace flaxlap::cuda

#endif  // FLAXLAP_KERNELS_CUDA_VENDOR_CUH_
