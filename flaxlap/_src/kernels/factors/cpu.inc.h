// Factors of small matrices. One matrix is a task.

#include "flaxlap/_src/kernels/factors/square.inc.h"

// Calls factor(a, b, at) with each matrix in `a`, and writes `b` as the first result. at(result, items) is
// the matrix's place in a result that has so many items for each.
template <class T, class Factor>
void ForMatrices(const MatrixCall<T>& call, Tasks& tasks, Factor factor) {
  const int64_t n = call.size;
  Scratch scratch;
  const auto parts = scratch.Take<T>(n * Padded<T>(n), n * Padded<T>(n));
  const Square<T, T> a{parts[0], n}, b{parts[1], n};
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const auto at = [&](const auto& array, int64_t items) {
        return array.at(call.batch, task / call.matrices) + task % call.matrices * items;
      };
      for (int64_t i = 0; i < n; ++i) CopyPadded(at(call.matrix, n * n) + i * n, n, a.Row(i));
      factor(a, b, at);
      for (int64_t i = 0; i < n; ++i) std::copy_n(b.Row(i), n, at(call.out, n * n) + i * n);
    }
  }
}

// Like ForMatrices, but calls invert(a, inverse, at), and writes the upper factor as the first result.
template <class T, class Invert>
void ForInverses(const MatrixCall<T>& call, Tasks& tasks, Invert invert) {
  const int64_t n = call.size;
  std::vector<T> lower(n * Padded<T>(n)), scales(2 * Padded<T>(n));
  std::vector<int64_t> order(n);
  ForMatrices(call, tasks, [&](Square<T, T> a, Square<T, T> upper, auto at) {
    invert(a, SplitInverse<T, T>{upper, {lower.data(), n}, order.data(), scales.data()}, at);
  });
}

template <class T>
void Run(const InverseCall<T>& call, Tasks& tasks) {
  ForInverses(call, tasks, [&](Square<T, T> a, const SplitInverse<T, T>& inverse, auto at) {
    std::tie(*at(call.out_sign, 1), *at(call.out_logarithm, 1)) = inverse.SetWhole(a);
  });
}

template <class T>
void Run(const SplitInverseCall<T>& call, Tasks& tasks) {
  ForInverses(call, tasks, [&](Square<T, T> a, const SplitInverse<T, T>& inverse, auto at) {
    std::tie(*at(call.out_sign, 1), *at(call.out_logarithm, 1)) = inverse.Set(a);
    T* const left = at(call.out_left, a.n * a.n);
    for (int64_t i = 0; i < a.n; ++i) {
      for (int64_t j = 0; j < a.n; ++j) left[i * a.n + inverse.order[j]] = inverse.lower(i, j);
    }
  });
}

// row -= 2 (row . v) v, for a v of length 1 or 0 that is zero before `start`.
template <class T>
FLAXLAP_INLINE void Reflect(T* row, const T* v, int64_t start, int64_t size) {
  start = start / kLanes<T> * kLanes<T>;
  Vector<T> products = {};
  for (int64_t j = start; j < size; j += kLanes<T>) products += Load(row + j) * Load(v + j);
  const T factor = 2 * Sum<T>(products);
  for (int64_t j = start; j < size; j += kLanes<T>) Store(row + j, Load(row + j) - factor * Load(v + j));
}

// By Householder's reflections, with LAPACK's signs. Each row of `a` becomes the normal of one.
template <class T>
void Orthonormalise(const Square<T, T> a, const Square<T, T> out) {
  const int64_t n = a.n;
  for (int64_t k = 0; k < n; ++k) {
    T* const v = a.Row(k);
    T largest = 0;
    for (int64_t j = k; j < n; ++j) largest = std::max(largest, std::abs(v[j]));
    double tail = 0;
    for (int64_t j = k; j < n && largest != 0; ++j) v[j] /= largest, tail += j > k ? v[j] * v[j] : 0;
    const double first = v[k] + std::copysign(std::sqrt(tail + v[k] * v[k]), v[k]);
    const T scale = tail == 0 ? 0 : 1 / std::sqrt(tail + first * first);
    v[k] = first;
    for (int64_t j = 0; j < n; ++j) v[j] = j < k ? 0 : v[j] * scale;
    for (int64_t i = k + 1; i < n; ++i) Reflect(a.Row(i), v, k, n);
  }
  out.SetToIdentity();
  for (int64_t k = n - 1; k >= 0; --k) {
    for (int64_t i = k; i < n; ++i) Reflect(out.Row(i), a.Row(k), k, n);
  }
}

template <class T>
void Run(const OrthonormalCall<T>& call, Tasks& tasks) {
  ForMatrices(call, tasks, [](Square<T, T> a, Square<T, T> out, auto) { Orthonormalise(a, out); });
}

// Reads the lower triangle of `a`, and leaves the factor's inverse there.
template <class T>
void Factorise(const Square<T, T> a, const Square<T, T> upper) {
  const int64_t n = a.n;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < upper.stride; ++j) upper.Row(i)[j] = j >= i && j < n ? a(j, i) : 0;
    for (int64_t k = 0; k < i; ++k) upper.Subtract(i, upper(k, i), k, i);
    upper.Divide(i, upper(i, i) > 0 ? std::sqrt(upper(i, i)) : std::numeric_limits<T>::quiet_NaN());
    std::fill_n(upper.Row(i), i, T(0));
  }
  a.SetToIdentity();
  for (int64_t i = n - 1; i >= 0; --i) {
    for (int64_t k = i + 1; k < n; ++k) a.Subtract(i, upper(i, k), k, k);
    a.Divide(i, upper(i, i));
  }
}

template <class T>
void Run(const CholeskyCall<T>& call, Tasks& tasks) {
  ForMatrices(call, tasks, [&](Square<T, T> a, Square<T, T> upper, auto at) {
    Factorise(a, upper);
    for (int64_t i = 0; i < a.n; ++i) std::copy_n(a.Row(i), a.n, at(call.out_inverse, a.n * a.n) + i * a.n);
  });
}
