// The elementwise jet's backward pass on a GPU. A thread takes one pack of a row through the slots.
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::elementwise_backward {

constexpr int kThreads = 128;

// __init__.py has the meaning of the buffers.
template <class T>
struct Call {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, rows = 0, features = 0;
  Batched<const T> jacobian, first, of_jacobian, of_laplacian, second, laplacian, diagonal;
  Batched<const bool> keep;
  Batched<T> out_jacobian, out_first, out_second, out_laplacian;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {slots, rows, features});
    first = in.Required("first", {rows, features});
    of_jacobian = in.Required("of_jacobian", {slots, rows, features});
    of_laplacian = in.Required("of_laplacian", {rows, features});
    second = in.Optional("second", {rows, features});
    laplacian = in.Optional("laplacian", {rows, features});
    keep = in.template Optional<bool>("keep", {rows, features});
    diagonal = in.Optional("diagonal", {in.OrOne(rows), slots});
    out_jacobian = in.Result("result 0", {slots, rows, features});
    out_first = in.Result("result 1", {rows, features});
    out_second = in.Result("result 2", {rows, features});
    out_laplacian = in.Result("result 3", {rows, features});
    batch = in.batch();
  }
};

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) Kernel(const Call<T> call) {
  const int64_t row_packs = CeilDiv(call.features, kPack<T>), plane = call.rows * call.features;
  const int64_t pack = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pack >= call.batch.count() * call.rows * row_packs) return;
  const int64_t sample = pack / row_packs / call.rows, row = pack / row_packs % call.rows;
  const int64_t column = pack % row_packs * kPack<T>, offset = row * call.features + column;
  const int count = min(call.features - column, int64_t{kPack<T>});

  auto at = [&](const auto& array) { return array.at(call.batch, sample) + offset; };
  auto read = [&](const auto& array) { return array ? Load<kWhole>(at(array), count) : Pack<T>{}; };
  const Pack<T> first = read(call.first), second = read(call.second), pull = read(call.of_laplacian);
  const T* diagonal = call.diagonal.at(call.batch, sample);
  if (diagonal && !call.diagonal.shared) diagonal += row * call.slots;
  bool kept[kPack<T>];
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) kept[i] = !call.keep || (i < count && at(call.keep)[i]);
  auto write = [&](T* to, Pack<T> x) {
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) x[i] = kept[i] ? x[i] : T{0};
    Store<kWhole>(to, count, x);
  };

  const T *in = at(call.jacobian), *pulled = at(call.of_jacobian);
  T* out = at(call.out_jacobian);
  Pack<T> along = {}, square = {};
#pragma unroll 2
  for (int64_t slot = 0; slot < call.slots; ++slot) {
    const Pack<T> x = Load<kWhole>(in + slot * plane, count);
    Pack<T> y = Load<kWhole>(pulled + slot * plane, count);
    const T weight = diagonal ? diagonal[slot] : T{1};
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      along[i] += x[i] * y[i];
      square[i] += weight * x[i] * x[i];
      // An absent term is left out, since zero times an infinity would be NaN.
      y[i] = first[i] * y[i] + (call.second ? 2 * weight * second[i] * pull[i] * x[i] : 0);
    }
    write(out + slot * plane, y);
  }

  Pack<T> laplacian = read(call.laplacian);
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) {
    if (call.laplacian) along[i] += pull[i] * laplacian[i];
    square[i] *= pull[i];
    laplacian[i] = first[i] * pull[i];
  }
  write(at(call.out_first), along);
  write(at(call.out_second), square);
  write(at(call.out_laplacian), laplacian);
}

template <class T>
ffi::Error Run(const Call<T>& call, const Device& device) {
  const int64_t packs = call.batch.count() * call.rows * CeilDiv(call.features, kPack<T>);
  const bool whole = HasWholePacks<T>(call.features, call.jacobian, call.first, call.of_jacobian,
                                      call.of_laplacian, call.second, call.laplacian, call.out_jacobian,
                                      call.out_first, call.out_second, call.out_laplacian);
  return Launch(whole ? Kernel<T, true> : Kernel<T, false>, {CeilDiv(packs, kThreads), kThreads, 0}, device,
                call);
}

}  // namespace flaxlap::cuda::elementwise_backward

FLAXLAP_CUDA_HANDLER(elementwise_backward, flaxlap::cuda::elementwise_backward::Call,
                     flaxlap::cuda::elementwise_backward::Run);
