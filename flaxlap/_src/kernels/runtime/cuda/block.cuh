// What the threads of a block do together.
#ifndef FLAXLAP_KERNELS_CUDA_BLOCK_CUH_
#define FLAXLAP_KERNELS_CUDA_BLOCK_CUH_

#include "flaxlap/_src/kernels/runtime/cuda/vendor.cuh"

namespace flaxlap::cuda {

// Returns the block's shared memory, whose size is given at launch.
template <class T>
__device__ __forceinline__ T* SharedMemory() {
#if defined(__CUDACC__) || defined(__HIP__)
  extern __shared__ __attribute__((aligned(16))) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
#else
  return static_cast<T*>(emulation::SharedMemory());
#endif
}

// Sums over the lanes whose numbers differ only in `bits`. The whole warp must call it.
template <class T>
__device__ __forceinline__ T SumOverLanes(T x, int bits) {
#pragma unroll
  for (int bit = 1; bit < Lanes(); bit *= 2) {
    if (bits & bit) x += FromOtherLane(x, bit);
  }
  return x;
}

// Sums over each run of `group` threads, which is a power of two, or the whole block. The whole block must
// call it. `scratch` has an item for each warp.
template <class T>
__device__ __forceinline__ T SumOverGroup(T x, int group, T* scratch) {
  x = SumOverLanes(x, group < Lanes() ? group - 1 : Lanes() - 1);
  if (group <= Lanes()) return x;
  if (threadIdx.x % Lanes() == 0) scratch[threadIdx.x / Lanes()] = x;
  __syncthreads();
  const int warps = group / Lanes(), first = threadIdx.x / group * warps;
  x = 0;
#pragma unroll 1
  for (int warp = 0; warp < warps; ++warp) x += scratch[first + warp];
  __syncthreads();
  return x;
}

// Waits for the copies of all the block's threads. It is also a barrier.
__device__ __forceinline__ void FinishCopies() {
  AwaitOwnCopies();
  __syncthreads();
}

}  // namespace flaxlap::cuda

#endif  // FLAXLAP_KERNELS_CUDA_BLOCK_CUH_
