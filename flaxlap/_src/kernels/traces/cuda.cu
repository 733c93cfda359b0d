// The traces of M = A^-1 J and of M M on a GPU, without writing M. A block takes one slot of one matrix, and
// reads it through the cache. A thread computes two mirrored tiles at a time, so tr(M M) needs no exchange.
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::traces {

constexpr int kThreads = 256, kMaxSize = 256, kTile = 4;

// __init__.py has the meaning of the buffers.
template <class T>
struct Call {
  static constexpr int kFirstResultRank = 2;
  Batch batch;
  int64_t slots = 0, matrices = 0, size = 0;
  Batched<const T> transposed, jacobian;
  Batched<T> out_trace, out_square;

  template <class Reader>
  void Read(Reader& in) {
    transposed = in.Required("transposed", {matrices, size, size});
    jacobian = in.Required("jacobian", {slots, matrices, size, size});
    out_trace = in.Result("result 0", {slots, matrices});
    out_square = in.Result("result 1", {slots, matrices});
    batch = in.batch();
  }
};

// Reads kTile items of a row, with zeros past its end.
template <class T, bool kWhole>
struct Strip {
  Pack<T> packs[kTile / kPack<T>];

  __device__ Strip(const T* row, int first, int size) {
#pragma unroll
    for (int p = 0; p < kTile / kPack<T>; ++p) {
      packs[p] = Load<kWhole>(row + first + p * kPack<T>, size - first - p * kPack<T>);
    }
  }
  __device__ T operator[](int i) const { return packs[i / kPack<T>][i % kPack<T>]; }
};

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) Kernel(const Call<T> call) {
  const int size = call.size, tiles = CeilDiv(size, kTile);
  // Neighbouring blocks share an inverse.
  const int64_t slot = blockIdx.x % call.slots, matrix = blockIdx.x / call.slots % call.matrices;
  const int64_t sample = blockIdx.x / call.slots / call.matrices, place = slot * call.matrices + matrix;
  const T* inverse = call.transposed.at(call.batch, sample) + matrix * size * size;
  const T* jacobian = call.jacobian.at(call.batch, sample) + place * size * size;

  T trace = 0, square = 0;
  for (int top = 0, left = threadIdx.x;; left += kThreads) {
    while (left >= tiles && top < tiles) left -= tiles - ++top;
    if (top == tiles) break;
    T tile[kTile][kTile] = {}, mirror[kTile][kTile] = {};
    for (int row = 0; row < size * size; row += size) {
      const Strip<T, kWhole> a_top(inverse + row, top * kTile, size),
          a_left(inverse + row, left * kTile, size);
      const Strip<T, kWhole> j_top(jacobian + row, top * kTile, size);
      const Strip<T, kWhole> j_left(jacobian + row, left * kTile, size);
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
#pragma unroll
        for (int j = 0; j < kTile; ++j)
          tile[i][j] += a_top[i] * j_left[j], mirror[i][j] += a_left[j] * j_top[i];
      }
    }
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
      if (top == left) trace += tile[i][i];
#pragma unroll
      for (int j = 0; j < kTile; ++j) square += (top == left ? 1 : 2) * tile[i][j] * mirror[i][j];
    }
  }
  trace = SumOverGroup(trace, kThreads, SharedMemory<T>());
  square = SumOverGroup(square, kThreads, SharedMemory<T>());
  if (threadIdx.x > 0) return;
  call.out_trace.at(call.batch, sample)[place] = trace;
  call.out_square.at(call.batch, sample)[place] = square;
}

template <class T>
ffi::Error Run(const Call<T>& call, const Device& device) {
  if (call.size > kMaxSize) return TooLarge("rows");
  const Grid grid = {call.batch.count() * call.matrices * call.slots, kThreads,
                     kThreads / device.lanes * int{sizeof(T)}};
  const bool whole = HasWholePacks<T>(call.size, call.transposed, call.jacobian);
  return Launch(whole ? Kernel<T, true> : Kernel<T, false>, grid, device, call);
}

}  // namespace flaxlap::cuda::traces

FLAXLAP_CUDA_HANDLER(traces, flaxlap::cuda::traces::Call, flaxlap::cuda::traces::Run);
