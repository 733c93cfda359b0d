// The steps of a restart that restarts.py defines. One sample is a task.

#include "flaxlap/_src/kernels/runtime/cpu/math.inc.h"

template <class Body>
void ForSamples(Tasks& tasks, Body body) {
  for (Range range; tasks.Next(range);) {
    for (int64_t sample = range.start; sample < range.stop; ++sample) body(sample);
  }
}

// Returns a size as it is, or 1 if it is no number to divide by.
template <class T>
FLAXLAP_INLINE T AsDivisor(T size) {
  return size > 0 && size < std::numeric_limits<T>::infinity() ? size : 1;
}

// Raises each of the `largest` to the size of the row's entry, divided by `unit`.
template <class T>
FLAXLAP_INLINE void RaiseToRow(T* largest, const T* row, int64_t n, T unit) {
  ForVectors<T>(n, [&](int64_t j, auto part) FLAXLAP_INLINE_LAMBDA {
    Store(largest + j, Larger<T>(Load(largest + j), Abs<T>(Load(row + j, part)) / unit));
  });
}

// Returns the geometric mean of a padded row of sizes, in which zeros and negligible entries have little say.
template <class T>
T TypicalSize(const T* sizes, int64_t n) {
  constexpr T kMaxSpread = 64;
  const Vector<T> zero = {}, one = Math<T>::All(1);
  Vector<T> largest_by_lane = {}, logarithms = {}, counts = {};
  for (int64_t j = 0; j < n; j += kLanes<T>) largest_by_lane = Larger<T>(largest_by_lane, Load(sizes + j));
  const T largest = AsDivisor(Largest<T>(largest_by_lane));
  for (int64_t j = 0; j < n; j += kLanes<T>) {
    const Vector<T> size = Load(sizes + j);
    logarithms += Math<T>::Log(size > 0 ? size / largest : one);
    counts += size > 0 ? one : zero;
  }
  const T mean = Sum<T>(logarithms) / std::max(Sum<T>(counts), T(1));
  return largest * std::max(std::exp(mean), 1 / kMaxSpread);
}

template <class T>
void Run(const ColumnSizesCall<T>& call, Tasks& tasks) {
  const int64_t n = call.columns, padded = Padded<T>(n);
  Scratch scratch;
  const auto memory = scratch.Take<T>(padded, padded, padded);
  T *const units = memory[0], *const relative = memory[1], *const sizes = memory[2];
  ForSamples(tasks, [&](int64_t sample) {
    const T* const jacobian = call.jacobian.at(call.batch, sample);
    T* const row_sizes = call.out_row_sizes.at(call.batch, sample);
    std::fill_n(units, padded, T(0));
    for (int64_t k = 0; k < call.rows; ++k) RaiseToRow(units, jacobian + k * n, n, T(1));
    for (int64_t j = 0; j < padded; ++j) units[j] = AsDivisor(units[j]);

    std::fill_n(sizes, padded, T(0));
    for (int64_t k = 0; k < call.rows; ++k) {
      const T* const row = jacobian + k * n;
      ForVectors<T>(n, [&](int64_t j, auto part) FLAXLAP_INLINE_LAMBDA {
        Store(relative + j, Abs<T>(Load(row + j, part)) / Load(units + j));
      });
      row_sizes[k] = TypicalSize(relative, n);
      RaiseToRow(sizes, row, n, row_sizes[k]);
    }
    std::copy_n(sizes, n, call.out_sizes.at(call.batch, sample));
  });
}

// Subtracts 2 (row . v) v from kRows rows, which share the loads of v and hide each other's latency.
template <int kRows, class T>
FLAXLAP_INLINE void ReflectRows(const Square<T, T> a, int64_t first, const T* v, int64_t start) {
  T* const rows = a.Row(first);
  Vector<T> products[kRows] = {};
  for (int64_t j = start; j < a.n; j += kLanes<T>) {
    FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) products[m] += Load(rows + m * a.stride + j) * Load(v + j);
  }
  T factors[kRows];
  FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) factors[m] = 2 * Sum<T>(products[m]);
  for (int64_t j = start; j < a.n; j += kLanes<T>) {
    const Vector<T> normal = Load(v + j);
    FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) {
      T* const place = rows + m * a.stride + j;
      Store(place, Load(place) - factors[m] * normal);
    }
  }
}

// Reflects the rows from `first` on along v, which has the length 1 or 0 and is zero before the column k.
template <class T>
void Reflect(const Square<T, T> a, int64_t first, const T* v, int64_t k) {
  for (; first + 4 <= a.n; first += 4) ReflectRows<4>(a, first, v, a.VectorStart(k));
  for (; first < a.n; ++first) ReflectRows<1>(a, first, v, a.VectorStart(k));
}

// Sets `out` to orthonormal rows, of which the first k span the first k of `a`. This takes Householder's
// reflections with LAPACK's signs, and each row of `a` becomes the normal of one.
template <class T>
void Orthonormalise(const Square<T, T> a, const Square<T, T> out) {
  const int64_t n = a.n;
  for (int64_t k = 0; k < n; ++k) {
    T* const v = a.Row(k);
    T largest = 0;
    for (int64_t j = k; j < n; ++j) largest = std::max(largest, std::abs(v[j]));
    if (largest != 0) a.Divide(k, largest);
    double tail = 0;
    for (int64_t j = k + 1; j < n; ++j) tail += v[j] * v[j];
    const double first = v[k] + std::copysign(std::sqrt(tail + v[k] * v[k]), v[k]);
    std::fill_n(v, k, T(0));
    v[k] = first;
    a.Scale(k, tail == 0 ? 0 : 1 / std::sqrt(tail + first * first));
    Reflect(a, k + 1, v, k);
  }
  out.SetToIdentity();
  for (int64_t k = n - 1; k >= 0; --k) Reflect(out, k, a.Row(k), k);
}

template <class T>
bool IsFinite(const Square<T, T> a) {
  Vector<T> zeros = {};
  for (const T* place = a.data; place < a.Row(a.n); place += kLanes<T>) zeros += T(0) * Load(place);
  return Sum<T>(zeros) == 0;
}

template <class T>
void Run(const RotationCall<T>& call, Tasks& tasks) {
  constexpr T kLikeSize = 16;
  const int64_t n = call.size, size = n * Padded<T>(n);
  Scratch scratch;
  const auto memory = scratch.Take<T>(size, size, size, n);
  const Square<T, T> start{memory[0], n}, gram{memory[1], n}, iterate{memory[2], n};
  T* const classes = memory[3];
  std::vector<int64_t> order(n);
  ForSamples(tasks, [&](int64_t sample) {
    const T* const sizes = call.sizes.at(call.batch, sample);
    const auto size_of = [&](int64_t i) {
      return sizes[i] > 0 ? sizes[i] : T(0);
    };  // A NaN cannot be sorted.
    for (int64_t i = 0; i < n; ++i) order[i] = i;
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return size_of(a) > size_of(b); });
    const T top = std::log(AsDivisor(size_of(order[0])));
    for (int64_t i = 0; i < n; ++i)
      classes[i] = std::floor((top - std::log(size_of(order[i]))) / std::log(kLikeSize));

    const T *const given_gram = call.gram.at(call.batch, sample), *const random =
                                                                      call.start.at(call.batch, sample);
    start.SetToZero();
    gram.SetToZero();
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) {
        if (classes[i] != classes[j]) continue;
        start.Row(i)[j] = random[i * n + j];
        gram.Row(i)[j] = given_gram[order[i] * n + order[j]];
      }
    }
    Multiply<T>({{start.data, start.stride, gram.data}}, iterate.data, n, n, n, 1, false);
    const Square<T, T> rows = start;
    Orthonormalise(iterate, rows);
    if (!IsFinite(rows)) rows.SetToIdentity();

    T* const out = call.out.at(call.batch, sample);
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < n; ++j) out[order[i] * n + j] = rows(j, i);
    }
  });
}

// Turns an upper triangle into its Cholesky factor U, and sets `inverse` to that of U. Both hold NaN if the
// matrix is not positive.
template <class T>
void Cholesky(const Square<T, T> upper, const Square<T, T> inverse) {
  const int64_t n = upper.n;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t k = 0; k < i; ++k) upper.Subtract(i, upper(k, i), k, i);
    upper.Divide(i, upper(i, i) > 0 ? std::sqrt(upper(i, i)) : std::numeric_limits<T>::quiet_NaN());
    std::fill_n(upper.Row(i), i, T(0));
  }
  inverse.SetToInverseOfUpper(upper);
}

template <class T>
void Run(const EliminationCall<T>& call, Tasks& tasks) {
  constexpr T kMaxGrowth = 16;
  const int64_t n = call.size, size = n * Padded<T>(n);
  Scratch scratch;
  const auto memory = scratch.Take<T>(size, size, n, n);
  const Square<T, T> upper{memory[0], n}, inverse{memory[1], n};
  T *const lengths = memory[2], *const pivots = memory[3];
  ForSamples(tasks, [&](int64_t sample) {
    const T* const gram = call.gram.at(call.batch, sample);
    for (int64_t i = 0; i < n; ++i) lengths[i] = std::sqrt(gram[i * n + i]);
    upper.SetToZero();
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = i; j < n; ++j) upper.Row(i)[j] = gram[i * n + j] / (lengths[i] * lengths[j]);
    }
    Cholesky(upper, inverse);

    for (int64_t i = 0; i < n; ++i) pivots[i] = upper(i, i) * lengths[i];
    int is_stable = true;
    for (int64_t i = 0; i < n; ++i) {
      T *const upper_row = upper.Row(i), *const inverse_row = inverse.Row(i);
      const T pivot = pivots[i], length = lengths[i];
      for (int64_t j = i; j < n; ++j) {
        upper_row[j] = upper_row[j] * lengths[j] / pivot;
        is_stable &= (std::abs(inverse_row[j]) < kMaxGrowth) & (std::abs(upper_row[j]) < kMaxGrowth);
        inverse_row[j] = inverse_row[j] * pivots[j] / length;
      }
    }
    if (!is_stable) {
      upper.SetToIdentity();
      inverse.SetToIdentity();
    }
    upper.Write(call.out_upper.at(call.batch, sample));
    inverse.Write(call.out_inverse.at(call.batch, sample));
  });
}
