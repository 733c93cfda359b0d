// The norm jets on a GPU. A group of threads holds one row in registers, and takes it through the slots.
#include "flaxlap/_src/kernels/norm/call.h"
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::norm {

constexpr int kPacks = 2;  // Each thread holds so many packs of a row.
constexpr int kMinThreads = 64, kMaxThreads = 256;

// One thread's part of a row. Items past the row's end are zero.
template <class T>
struct Part {
  static constexpr int kItems = kPacks * kPack<T>;
  Pack<T> packs[kPacks];

  __device__ T& operator[](int i) { return packs[i / kPack<T>][i % kPack<T>]; }
};

template <class T, bool kWhole>
struct Columns {
  int first, step, end;

  __device__ bool Has(int i) const { return first + i / kPack<T> * step + (kWhole ? 0 : i % kPack<T>) < end; }

  __device__ Part<T> Read(const T* row) const {
    Part<T> part;
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      part.packs[p] = Load<kWhole>(row + first + p * step, end - first - p * step);
    return part;
  }

  __device__ void Write(T* row, const Part<T>& part) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      Store<kWhole>(row + first + p * step, end - first - p * step, part.packs[p]);
  }
};

template <class T, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads)
    Kernel(const NormCall<T> call, const int group, const bool centred) {
  constexpr int kItems = Part<T>::kItems;
  const int64_t rows = call.batch.count() * call.rows, plane = call.rows * call.features;
  const int64_t wanted = int64_t{blockIdx.x} * (blockDim.x / group) + threadIdx.x / group;
  const int64_t sample = min(wanted, rows - 1) / call.rows, row = min(wanted, rows - 1) % call.rows;
  const int64_t offset = row * call.features;
  // A group past the last row has no columns, but still joins the barriers and shuffles.
  const Columns<T, kWhole> columns = {static_cast<int>(threadIdx.x % group) * kPack<T>, group * kPack<T>,
                                      wanted < rows ? static_cast<int>(call.features) : 0};

  const T* in = call.jacobian.at(call.batch, sample) + offset;
  T* out = call.out_jacobian.at(call.batch, sample) + offset;
  const T* diagonal = call.diagonal.at(call.batch, sample);
  if (diagonal && !call.diagonal.shared) diagonal += row * call.slots;
  const T inverse = call.inverse.at(call.batch, sample)[row], share = T{1} / call.features;
  Part<T> unit = columns.Read(call.unit.at(call.batch, sample) + offset), scale;
#pragma unroll
  for (int i = 0; i < kItems; ++i) scale[i] = 1;
  if (call.scale) scale = columns.Read(call.scale.at(call.batch, sample) + (call.scale.shared ? 0 : offset));

  auto mean = [&](T sum) { return share * SumOverGroup(sum, group, SharedMemory<T>()); };
  // Turns x into u = s (x - mean x), and returns a = mean(y u).
  auto project = [&](Part<T>& x) {
    T sum = 0, along = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) sum += x[i];
    const T centre = centred ? mean(sum) : T{0};
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      x[i] = columns.Has(i) ? inverse * (x[i] - centre) : T{0};
      along += unit[i] * x[i];
    }
    return mean(along);
  };

  T a_a = 0, u_u = 0;
  Part<T> a_u = {}, next = columns.Read(in);
  for (int64_t slot = 0; slot < call.slots; ++slot) {
    Part<T> u = next;
    if (slot + 1 < call.slots) next = columns.Read(in + (slot + 1) * plane);
    const T weight = diagonal ? diagonal[slot] : T{1};
    const T a = project(u);
    T square = 0;
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      square += u[i] * u[i];
      a_u[i] += weight * a * u[i];
      u[i] = (u[i] - unit[i] * a) * scale[i];
    }
    a_a += weight * a * a;
    u_u += weight * square;
    columns.Write(out + slot * plane, u);
  }

  Part<T> total = {};
  T spread = 3 * a_a - mean(u_u);
  if (call.laplacian) {
    total = columns.Read(call.laplacian.at(call.batch, sample) + offset);
    spread -= project(total);
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) total[i] = (total[i] + unit[i] * spread - 2 * a_u[i]) * scale[i];
  columns.Write(call.out_laplacian.at(call.batch, sample) + offset, total);
}

template <bool kCentred, class T>
ffi::Error Run(const NormCall<T>& call, const Device& device) {
  if (call.features > kMaxThreads * Part<T>::kItems) return TooLarge("features");
  int group = 1;
  while (group * Part<T>::kItems < call.features) group *= 2;
  const int threads = group < kMinThreads ? kMinThreads : group;
  const bool whole = HasWholePacks<T>(call.features, call.jacobian, call.unit, call.laplacian, call.scale,
                                      call.out_jacobian, call.out_laplacian);
  const Grid grid = {CeilDiv(call.batch.count() * call.rows, threads / group), threads,
                     threads / device.lanes * int{sizeof(T)}};
  return Launch(whole ? Kernel<T, true> : Kernel<T, false>, grid, device, call, group, kCentred);
}

}  // namespace flaxlap::cuda::norm

FLAXLAP_CUDA_HANDLER(layer_norm, flaxlap::NormCall, flaxlap::cuda::norm::Run<true>);
FLAXLAP_CUDA_HANDLER(rms_norm, flaxlap::NormCall, flaxlap::cuda::norm::Run<false>);
