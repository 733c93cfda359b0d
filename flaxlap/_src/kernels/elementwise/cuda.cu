// The elementwise jet on a GPU. A thread takes one pack of a row through the slots.
#include "flaxlap/_src/kernels/elementwise/call.h"
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::elementwise {

constexpr int kThreads = 128;
constexpr int kSlotsInFlight = 4;
// With fewer packs than this the device would idle, so several threads share the slots of each.
constexpr int64_t kEnoughThreads = 1 << 18;
constexpr int kMaxTeam = 32;

template <class T, bool kWhole, bool kShifted>
__global__ void __launch_bounds__(kThreads) Kernel(const ElementwiseCall<T> call, const int team) {
  const int width = kThreads / team, member = threadIdx.x / width;
  const int64_t row_packs = CeilDiv(call.features, kPack<T>), plane = call.rows * call.features;
  const int64_t packs = call.batch.count() * call.rows * row_packs;
  const int64_t wanted = int64_t{blockIdx.x} * width + threadIdx.x % width;
  const int64_t pack = wanted < packs ? wanted : packs - 1;
  const int64_t sample = pack / row_packs / call.rows, row = pack / row_packs % call.rows;
  const int64_t column = pack % row_packs * kPack<T>, offset = row * call.features + column;
  const int count = wanted < packs ? min(call.features - column, int64_t{kPack<T>}) : 0;

  const T* in = call.jacobian.at(call.batch, sample) + offset;
  T* out = call.out_jacobian.at(call.batch, sample) + offset;
  const T* diagonal = call.diagonal.at(call.batch, sample);
  if (diagonal && !call.diagonal.shared) diagonal += row * call.slots;
  const T* gram = call.gram.at(call.batch, sample);
  if (gram && !call.gram.shared) gram += row * call.slots * call.slots;
  const Pack<T> first = Load<kWhole>(call.first.at(call.batch, sample) + offset, count);
  const bool* keep = call.keep.at(call.batch, sample);
  bool kept[kPack<T>];
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) kept[i] = !keep || (i < count && keep[offset + i]);

  const int64_t shift_step = call.offset.shared ? call.features : plane;
  const T* shift = call.offset.at(call.batch, sample);
  if (shift) shift += call.offset.shared ? column : offset;
  auto read = [&](int64_t slot, int items) {
    Pack<T> x = Load<kWhole>(in + slot * plane, items);
    if constexpr (kShifted) {
      const Pack<T> added = Load<kWhole>(shift + slot * shift_step, items);
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) x[i] += added[i];
    }
    return x;
  };

  Pack<T> square = {};
  for (int64_t start = member; start < call.slots; start += team * kSlotsInFlight) {
    Pack<T> x[kSlotsInFlight];
#pragma unroll
    for (int s = 0; s < kSlotsInFlight; ++s) {
      const int64_t slot = start + s * team;
      x[s] = read(slot, slot < call.slots ? count : 0);
    }
#pragma unroll
    for (int s = 0; s < kSlotsInFlight; ++s) {
      const int64_t slot = start + s * team;
      if (slot >= call.slots) break;
      const T weight = diagonal ? diagonal[slot] : T{1};
      Pack<T> scaled;
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) {
        square[i] += weight * x[s][i] * x[s][i];
        scaled[i] = kept[i] ? first[i] * x[s][i] : T{0};
      }
      Store<kWhole>(out + slot * plane, count, scaled);
    }
  }

  if (gram && !diagonal) {  // A Gram matrix has few slots, so the cache still holds them.
    square = {};
    for (int64_t k = member; k < call.slots; k += team) {
      const Pack<T> left = read(k, count);
      for (int64_t l = 0; l < call.slots; ++l) {
        const Pack<T> right = read(l, count);
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i) square[i] += gram[k * call.slots + l] * left[i] * right[i];
      }
    }
  }

  if (team > 1) {
    Pack<T>* parts = SharedMemory<Pack<T>>();
    parts[threadIdx.x] = square;
    __syncthreads();
    if (member > 0) return;
    for (int other = 1; other < team; ++other) {
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) square[i] += parts[threadIdx.x + other * width][i];
    }
  }

  Pack<T> laplacian = {}, second = {}, total;
  if (call.laplacian) laplacian = Load<kWhole>(call.laplacian.at(call.batch, sample) + offset, count);
  if (call.second) second = Load<kWhole>(call.second.at(call.batch, sample) + offset, count);
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) {
    // An absent term is left out, since zero times an infinity would be NaN.
    const T sum = (call.laplacian ? first[i] * laplacian[i] : 0) + (call.second ? second[i] * square[i] : 0);
    total[i] = kept[i] ? sum : T{0};
  }
  Store<kWhole>(call.out_laplacian.at(call.batch, sample) + offset, count, total);
}

template <class T>
ffi::Error Run(const ElementwiseCall<T>& call, const Device& device) {
  const int64_t packs = call.batch.count() * call.rows * CeilDiv(call.features, kPack<T>);
  int team = 1;
  while (team < kMaxTeam && packs * team < kEnoughThreads && 2 * team * kSlotsInFlight <= call.slots)
    team *= 2;
  const bool whole = HasWholePacks<T>(call.features, call.jacobian, call.first, call.second, call.laplacian,
                                      call.offset, call.out_jacobian, call.out_laplacian);
  const Grid grid = {CeilDiv(packs, kThreads / team), kThreads, team > 1 ? kThreads * 16 : 0};
  auto kernel = whole ? Kernel<T, true, false> : Kernel<T, false, false>;
  if (call.offset) kernel = whole ? Kernel<T, true, true> : Kernel<T, false, true>;
  return Launch(kernel, grid, device, call, team);
}

}  // namespace flaxlap::cuda::elementwise

FLAXLAP_CUDA_HANDLER(elementwise, flaxlap::ElementwiseCall, flaxlap::cuda::elementwise::Run);
