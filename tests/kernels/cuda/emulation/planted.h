// Kernels with known faults, which show that the emulation finds such faults. Each reverses 64 items.
#include "flaxlap/_src/kernels/elementwise/call.h"
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"

namespace flaxlap::cuda::planted {

enum Fault { kNone, kNoBarrier, kShuffleAsBarrier, kBlocksOverlap, kSharedOverrun, kNoWait, kBadLaunch };

template <class T>
__global__ void Kernel(const T* in, T* out, const Fault fault) {
  T* shared = SharedMemory<T>();
  const int thread = threadIdx.x;
  StartCopy<1>(shared + thread + (fault == kSharedOverrun), in + thread);
  if (fault != kNoWait) FinishCopies();
  // Reverses each warp's part, and then swaps the parts.
  const T item = shared[thread ^ 31];
  if (fault == kShuffleAsBarrier) {
    SumOverLanes(item, Lanes() - 1);
  } else {
    SyncWarp();
  }
  shared[thread] = item;
  if (fault != kNoBarrier) __syncthreads();
  out[thread] = shared[thread ^ 32];
  FinishCopies();
}

// The number of rows is the fault plus one.
template <class T>
ffi::Error Run(const ElementwiseCall<T>& call, const Device& device) {
  const auto fault = static_cast<Fault>(call.rows - 1);
  const Grid grid = {fault == kBlocksOverlap ? 2 : 1, 64,
                     fault == kBadLaunch ? 1 << 20 : 64 * int{sizeof(T)}};
  return Launch(Kernel<T>, grid, device, call.jacobian.data, call.out_jacobian.data, fault);
}

}  // namespace flaxlap::cuda::planted

FLAXLAP_CUDA_HANDLER(planted, flaxlap::ElementwiseCall, flaxlap::cuda::planted::Run);
