// What the threads of a block do together.
#ifndef FLAXLAP_KERNELS_CUDA_BLOCK_CUH_
#define FLAXLAP_KERNELS_CUDA_BLOCK_CUH_

#include <cuda_pipeline_primitives.h>
#include <cuda_runtime.h>

namespace flaxlap::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

// The block's shared memory, whose size is given at launch.
template <class T>
__device__ __forceinline__ T* SharedMemory() {
#ifdef __CUDACC__
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
#else
  return static_cast<T*>(emulation::SharedMemory());
#endif
}

// The sum over the lanes whose numbers differ only in `bits`. The whole warp must call it.
template <class T>
__device__ __forceinline__ T SumOverLanes(T x, int bits) {
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if (bits & bit) x += __shfl_xor_sync(kAllLanes, x, bit);
  }
  return x;
}

// The sum over each run of `group` threads: a power of two, or the whole block. The whole block must call
// it. `scratch` has an item for each warp.
template <class T>
__device__ __forceinline__ T SumOverGroup(T x, int group, T* scratch) {
  x = SumOverLanes(x, group < kWarp ? group - 1 : kWarp - 1);
  if (group <= kWarp) return x;
  if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = x;
  __syncthreads();
  const int warps = group / kWarp, first = threadIdx.x / group * warps;
  x = 0;
#pragma unroll 1
  for (int warp = 0; warp < warps; ++warp) x += scratch[first + warp];
  __syncthreads();
  return x;
}

// Starts a copy of kCount items to shared memory. It is complete after FinishCopies.
template <int kCount, class T>
__device__ __forceinline__ void StartCopy(T* to, const T* from) {
  __pipeline_memcpy_async(to, from, kCount * sizeof(T));
}

// Waits for the copies of all the block's threads. It is also a barrier.
__device__ __forceinline__ void FinishCopies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

}  // namespace flaxlap::cuda

#endif  // FLAXLAP_KERNELS_CUDA_BLOCK_CUH_
