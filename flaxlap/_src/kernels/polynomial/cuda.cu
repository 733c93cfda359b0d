// Rows that are polynomials in other rows, on a GPU. A thread computes one pack of every row. It reads each
// factor where it lies, and finds it in the cache after the first time.
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::polynomial {

constexpr int kThreads = 128;

// __init__.py has the meaning of the buffers.
template <class T>
struct Call {
  static constexpr int kFirstResultRank = 2;
  Batch batch;
  int64_t rows = 0, terms = 0, degree = 0, size = 0, a_rows = 0, b_rows = 0, c_rows = 0;
  Batched<const int32_t> stops, factors;
  Batched<const T> coefficients, a, b, c;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    stops = in.template Required<int32_t>("stops", {rows});
    factors = in.template Required<int32_t>("factors", {terms, degree});
    coefficients = in.Required("coefficients", {terms});
    a = in.Required("a", {a_rows, size});
    b = in.Optional("b", {b_rows, size});
    c = in.Optional("c", {c_rows, size});
    out = in.Result("result 0", {rows, size});
    batch = in.batch();
  }
};

template <class T, bool kWhole>
__global__ void FLAXLAP_LAUNCH_BOUNDS(kThreads, 1) Kernel(const Call<T> call) {
  const int64_t packs = CeilDiv(call.size, kPack<T>), pack = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (pack >= call.batch.count() * packs) return;
  const int64_t sample = pack / packs, column = pack % packs * kPack<T>;
  const int count = min(call.size - column, int64_t{kPack<T>});
  auto at = [&](const auto& array) { return array.at(call.batch, sample); };
  const int32_t *stops = at(call.stops), *factors = at(call.factors);
  const T *coefficients = at(call.coefficients), *a = at(call.a), *b = at(call.b), *c = at(call.c);
  const int64_t first_of_b = call.a_rows, first_of_c = first_of_b + call.b_rows;
  T* out = at(call.out) + column;

  for (int64_t row = 0, term = 0; row < call.rows; ++row) {
    Pack<T> total = {};
    for (; term < stops[row]; ++term) {
      Pack<T> product;
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) product[i] = coefficients[term];
      for (int64_t k = 0; k < call.degree; ++k) {
        const int64_t factor = factors[term * call.degree + k];
        if (factor < 0) continue;
        const T* from = factor < first_of_b   ? a + factor * call.size
                        : factor < first_of_c ? b + (factor - first_of_b) * call.size
                                              : c + (factor - first_of_c) * call.size;
        const Pack<T> x = Load<kWhole>(from + column, count);
#pragma unroll
        for (int i = 0; i < kPack<T>; ++i) product[i] *= x[i];
      }
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) total[i] += product[i];
    }
    Store<kWhole>(out + row * call.size, count, total);
  }
}

template <class T>
ffi::Error Run(const Call<T>& call, const Device& device) {
  const Grid grid = {CeilDiv(call.batch.count() * CeilDiv(call.size, kPack<T>), kThreads), kThreads, 0};
  const bool whole = HasWholePacks<T>(call.size, call.a, call.b, call.c, call.out);
  return Launch(whole ? Kernel<T, true> : Kernel<T, false>, grid, device, call);
}

}  // namespace flaxlap::cuda::polynomial

FLAXLAP_CUDA_HANDLER(polynomial, flaxlap::cuda::polynomial::Call, flaxlap::cuda::polynomial::Run);
