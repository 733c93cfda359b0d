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

  void SetToIdentity() const {
    std::fill_n(data, n * stride, T(0));
    for (int64_t i = 0; i < n; ++i) Row(i)[i] = 1;
  }

  void Swap(int64_t i, int64_t other) const { std::swap_ranges(Row(i), Row(i + 1), Row(other)); }

  // Row i -= factor times the other row, from about the column `start` on.
  FLAXLAP_INLINE void Subtract(int64_t i, S factor, int64_t other, int64_t start) const {
    T *const to = Row(i), *const from = Row(other);
    for (int64_t j = start / kLanes<T> * kLanes<T>; j < n; j += kLanes<T>) {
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

// Reduces [A | I] to [U | L^-1 P] with row pivoting, and then to [I | A^-1]. Returns sign and log |det|.
template <class T, class S>
std::pair<S, T> Invert(const Square<T, S> a, const Square<T, S> inverse) {
  const int64_t n = a.n;
  inverse.SetToIdentity();
  S sign = 1;
  double logarithm = 0;
  bool singular = false;
  for (int64_t c = 0; c < n; ++c) {
    int64_t best = c;
    for (int64_t i = c + 1; i < n; ++i) {
      if (a.Size(i, c) > a.Size(best, c)) best = i;
    }
    if (best != c) {
      a.Swap(c, best);
      inverse.Swap(c, best);
      sign = -sign;
    }
    const S pivot = a(c, c);
    const T size = std::abs(pivot);
    singular |= size == 0;
    if constexpr (Square<T, S>::kComplex) {
      sign *= pivot / size;
    } else {
      sign *= pivot < 0 ? T(-1) : pivot > 0 ? T(1) : pivot;
    }
    logarithm += std::log(static_cast<double>(size));
    for (int64_t i = c + 1; i < n && size != 0; ++i) {
      const S factor = a(i, c) / pivot;
      a.Subtract(i, factor, c, c);
      inverse.Subtract(i, factor, c, 0);
    }
  }
  for (int64_t i = n - 1; i >= 0; --i) {
    for (int64_t c = i + 1; c < n; ++c) inverse.Subtract(i, a(i, c), c, 0);
    inverse.Divide(i, a(i, i));
  }
  if (singular) return {S(0), -std::numeric_limits<T>::infinity()};
  return {sign, static_cast<T>(logarithm)};
}
