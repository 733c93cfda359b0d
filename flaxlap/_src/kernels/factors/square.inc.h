// Square matrices and their inverses.

// A square matrix in scratch memory, whose entries S are T or std::complex<T>. A row holds the real parts and
// then any imaginary parts, each padded to whole vectors.
template <class T, class S>
struct Square {
  static constexpr bool kComplex = !std::is_same_v<S, T>;
  T* data;
  int64_t n, half = Padded<T>(n), stride = kComplex ? 2 * half : half;

  FLAXLAP_INLINE T* Row(int64_t i) const { return data + i * stride; }

  FLAXLAP_INLINE S operator()(int64_t i, int64_t j) const {
    if constexpr (kComplex) {
      return {Row(i)[j], Row(i)[half + j]};
    } else {
      return Row(i)[j];
    }
  }

  // The 1-norm, by which LAPACK chooses pivots too.
  FLAXLAP_INLINE T Size(int64_t i, int64_t j) const {
    return kComplex ? std::abs(Row(i)[j]) + std::abs(Row(i)[half + j]) : std::abs(Row(i)[j]);
  }

  // The same for a vector of entries, from column j on.
  FLAXLAP_INLINE Vector<T> Sizes(int64_t i, int64_t j) const {
    const Vector<T> real = Abs<T>(Load(Row(i) + j));
    return kComplex ? real + Abs<T>(Load(Row(i) + half + j)) : real;
  }

  void SetToIdentity() const {
    std::fill_n(data, n * stride, T(0));
    for (int64_t i = 0; i < n; ++i) Row(i)[i] = 1;
  }

  void Swap(int64_t i, int64_t other) const { std::swap_ranges(Row(i), Row(i + 1), Row(other)); }

  void SwapColumns(int64_t j, int64_t other) const {
    for (T* part = data; part < Row(n); part += half) std::swap(part[j], part[other]);
  }

  // The row, from c on, with the largest entry in column c.
  FLAXLAP_INLINE int64_t PivotRow(int64_t c) const {
    int64_t best = c;
    T largest = Size(c, c);
    for (int64_t i = c + 1; i < n; ++i) {
      const T size = Size(i, c);
      best = size > largest ? i : best;
      largest = size > largest ? size : largest;
    }
    return best;
  }

  FLAXLAP_INLINE void Scale(int64_t i, T factor) const {
    for (int64_t j = 0; j < stride; j += kLanes<T>) Store(Row(i) + j, factor * Load(Row(i) + j));
  }

  // Row i -= factor times the other row, from about the column `start` on.
  FLAXLAP_INLINE void Subtract(int64_t i, S factor, int64_t other, int64_t start) const {
    Subtract(i, factor, other, start, n);
  }

  // The same, in the vectors that hold the columns from `start` up to `stop`.
  FLAXLAP_INLINE void Subtract(int64_t i, S factor, int64_t other, int64_t start, int64_t stop) const {
    T *const to = Row(i), *const from = Row(other);
    for (int64_t j = start / kLanes<T> * kLanes<T>; j < stop; j += kLanes<T>) {
      if constexpr (kComplex) {
        const Vector<T> x = Load(from + j), y = Load(from + half + j);
        Store(to + j, Load(to + j) - factor.real() * x + factor.imag() * y);
        Store(to + half + j, Load(to + half + j) - factor.real() * y - factor.imag() * x);
      } else {
        Store(to + j, Load(to + j) - factor * Load(from + j));
      }
    }
  }

  FLAXLAP_INLINE void Divide(int64_t i, S divisor) const {
    T* const row = Row(i);
    [[maybe_unused]] const S factor = T(1) / divisor;
    for (int64_t j = 0; j < n; j += kLanes<T>) {
      if constexpr (kComplex) {
        const Vector<T> x = Load(row + j), y = Load(row + half + j);
        Store(row + j, factor.real() * x - factor.imag() * y);
        Store(row + half + j, factor.real() * y + factor.imag() * x);
      } else {
        Store(row + j, Load(row + j) / divisor);
      }
    }
  }

  // The library's complex product also checks for NaN, which would double the cost of a trace.
  static FLAXLAP_INLINE S Times(S a, S b) {
    if constexpr (kComplex) {
      return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
    } else {
      return a * b;
    }
  }

  S Trace() const {
    S total = 0;
    for (int64_t i = 0; i < n; ++i) total += (*this)(i, i);
    return total;
  }

  S TraceOfSquare() const {
    const auto pair = [&](int64_t i, int64_t j) { return Times((*this)(i, j), (*this)(j, i)); };
    S total = 0;
    for (int64_t i = 0; i < n; ++i) {
      S even = 0, odd = 0;
      int64_t j = 0;
      for (; j + 1 < i; j += 2) {
        even += pair(i, j);
        odd += pair(i, j + 1);
      }
      if (j < i) even += pair(i, j);
      total += T(2) * (even + odd) + pair(i, i);
    }
    return total;
  }
};

template <class T>
FLAXLAP_INLINE Vector<T> Larger(Vector<T> a, Vector<T> b) {
  return b > a ? b : a;
}

// The powers of two that bring the magnitudes nearest to 1. They and their inverses are normal numbers.
template <class T>
FLAXLAP_INLINE Vector<T> ScalesFor(Vector<T> magnitudes) {
  constexpr Word<T> kExponentUnit = Word<T>{1} << (std::numeric_limits<T>::digits - 1);
  const Vector<T> lowest = Vector<T>{} + std::numeric_limits<T>::min(), highest = T(1) / lowest;
  const Vector<T> clipped = Larger<T>(lowest, magnitudes > highest ? highest : magnitudes);
  return T(1) / (Vector<T>)(((Bits<T>)clipped + kExponentUnit / 2) & -kExponentUnit);
}

// The inverse of a matrix A as two factors: A^-1 = upper lower P, where row i of P A is row order[i] of A.
// Both are triangular, except that the last row of `upper` is swapped with another. inverses.py does the
// same in XLA, and says why the factors are kept apart.
template <class T, class S>
struct SplitInverse {
  Square<T, S> upper, lower;
  int64_t* order;
  T* row_scales;  // has room for two padded rows
  T* column_scales = row_scales + upper.half;

  // Sets `upper` to the whole inverse of `a`, which it overwrites. Returns the sign and log |det|.
  std::pair<S, T> SetWhole(const Square<T, S> a) const {
    static_assert(!Square<T, S>::kComplex);
    Equilibrate(a);
    const std::pair<S, T> determinant = Eliminate(a);
    for (int64_t i = a.n - 1; i >= 0; --i) {
      for (int64_t c = i + 1; c < a.n; ++c) lower.Subtract(i, a(i, c), c, 0);
      lower.Divide(i, a(i, i));
      for (int64_t j = 0; j < a.n; ++j) upper.Row(i)[order[j]] = column_scales[i] * lower(i, j);
    }
    return determinant;
  }

  // Sets the factors to those of `a`, which it overwrites. Returns the sign and log |det|.
  std::pair<S, T> Set(const Square<T, S> a) const {
    Equilibrate(a);
    // Row pivoting puts a small pivot last if two rows nearly agree, but not if two columns do.
    std::copy_n(a.data, a.n * a.stride, upper.data);
    const int64_t weakest = WeakestColumn(upper), last = a.n - 1;
    a.SwapColumns(weakest, last);
    std::swap(column_scales[weakest], column_scales[last]);
    std::pair<S, T> determinant = Eliminate(a);
    upper.SetToIdentity();
    for (int64_t i = a.n - 1; i >= 0; --i) {
      for (int64_t c = i + 1; c < a.n; ++c) upper.Subtract(i, a(i, c), c, c);
      upper.Divide(i, a(i, i));
    }
    for (int64_t i = 0; i < a.n; ++i) upper.Scale(i, column_scales[i]);
    if (weakest != last) {
      upper.Swap(weakest, last);
      determinant.first = S(0) - determinant.first;
    }
    return determinant;
  }

  // The column that gets the smallest pivot in an elimination with row pivoting. Overwrites `a`.
  static int64_t WeakestColumn(const Square<T, S> a) {
    int64_t weakest = 0;
    T smallest = std::numeric_limits<T>::infinity();
    for (int64_t c = 0; c < a.n; ++c) {
      const int64_t best = a.PivotRow(c);
      if (best != c) a.Swap(c, best);
      const S pivot = a(c, c);
      if (a.Size(c, c) < smallest) {
        smallest = a.Size(c, c);
        weakest = c;
      }
      for (int64_t i = c + 1; i < a.n; ++i) a.Subtract(i, a(i, c) / pivot, c, c);
    }
    return weakest;
  }

  // Returns the power of two that brings the largest entry of row i nearest to 1.
  static T ScaleOfRow(const Square<T, S> a, int64_t i) {
    Vector<T> largest = {};
    for (int64_t j = 0; j < a.half; j += kLanes<T>) largest = Larger<T>(largest, a.Sizes(i, j));
    const Vector<T> scales = ScalesFor<T>(largest);
    T smallest = scales[0];
    for (int lane = 1; lane < kLanes<T>; ++lane) smallest = scales[lane] < smallest ? scales[lane] : smallest;
    return smallest;
  }

  void FindColumnScales(const Square<T, S> a) const {
    for (int64_t j = 0; j < a.half; j += kLanes<T>) {
      Vector<T> largest = {};
      for (int64_t i = 0; i < a.n; ++i) largest = Larger<T>(largest, a.Sizes(i, j));
      Store(column_scales + j, ScalesFor<T>(largest));
    }
  }

  static T Spread(const T* scales, int64_t n) {
    const auto [smallest, largest] = std::minmax_element(scales, scales + n);
    return *largest / *smallest;
  }

  // Scales the columns and then the rows to a largest entry near 1, so that units do not choose the pivots.
  // Rows of unlike units are also scaled first, as inverses.py explains.
  void Equilibrate(const Square<T, S> a) const {
    constexpr T kLikeSize = 16;
    FindColumnScales(a);
    for (int64_t i = 0; i < a.n; ++i) row_scales[i] = ScaleOfRow(a, i);
    if (Spread(row_scales, a.n) > std::max(Spread(column_scales, a.n), kLikeSize)) {
      for (int64_t i = 0; i < a.n; ++i) a.Scale(i, row_scales[i]);
      FindColumnScales(a);
    } else {
      std::fill_n(row_scales, a.n, T(1));
    }
    for (int64_t i = 0; i < a.n; ++i) {
      for (T* part = a.Row(i); part < a.Row(i + 1); part += a.half) {
        for (int64_t j = 0; j < a.half; j += kLanes<T>)
          Store(part + j, Load(part + j) * Load(column_scales + j));
      }
      const T scale = ScaleOfRow(a, i);
      row_scales[i] *= scale;
      a.Scale(i, scale);
    }
  }

  // Makes `a` upper triangular with row pivoting, and collects the row operations in `lower` and `order`.
  std::pair<S, T> Eliminate(const Square<T, S> a) const {
    const int64_t n = a.n;
    std::fill_n(lower.data, n * lower.stride, T(0));
    for (int64_t i = 0; i < n; ++i) order[i] = i;
    S sign = 1;
    double logarithm = 0;
    bool singular = false;
    for (int64_t c = 0; c < n; ++c) {
      const int64_t best = a.PivotRow(c);
      if (best != c) {
        a.Swap(c, best);
        lower.Swap(c, best);
        std::swap(order[c], order[best]);
        sign = -sign;
      }
      const T row_scale = row_scales[order[c]];
      lower.Row(c)[c] = row_scale;
      const S pivot = a(c, c);
      const T size = std::abs(pivot);
      singular |= size == 0;
      if constexpr (Square<T, S>::kComplex) {
        sign *= pivot / size;
      } else {
        sign *= pivot < 0 ? T(-1) : pivot > 0 ? T(1) : pivot;
      }
      logarithm += std::log(static_cast<double>(size) / row_scale / column_scales[c]);
      for (int64_t i = c + 1; i < n && size != 0; ++i) {
        const S factor = a(i, c) / pivot;
        a.Subtract(i, factor, c, c);
        lower.Subtract(i, factor, c, 0, c + 1);
      }
    }
    if (singular) return {S(0), -std::numeric_limits<T>::infinity()};
    return {sign, static_cast<T>(logarithm)};
  }
};
