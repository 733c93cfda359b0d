// Square matrices and their inverses.

// A number in each lane. The imaginary parts stay zero for real matrices.
template <class T>
struct Numbers {
  Vector<T> real = {}, imaginary = {};

  FLAXLAP_INLINE void Add(const Numbers& other, T factor) {
    real += factor * other.real;
    imaginary += factor * other.imaginary;
  }
};

// Calls add(sum, i) for each i of the range. Two sums take turns, so that an addition need not wait.
template <class T, class Add>
FLAXLAP_INLINE Numbers<T> SumOver(Range range, Add add) {
  Numbers<T> even, odd;
  int64_t i = range.start;
  for (; i + 1 < range.stop; i += 2) {
    add(even, i);
    add(odd, i + 1);
  }
  if (i < range.stop) add(even, i);
  even.Add(odd, 1);
  return even;
}

// A square matrix in scratch memory, whose entries S are T or std::complex<T>. A row holds the real parts and
// then any imaginary parts, each padded to whole vectors.
template <class T, class S>
struct Square {
  static constexpr bool kComplex = !std::is_same_v<S, T>;
  T* data;
  int64_t n, half = Padded<T>(n), stride = kComplex ? 2 * half : half;

  // Returns the first column of the vector that holds column j.
  static FLAXLAP_INLINE int64_t VectorStart(int64_t j) { return j / kLanes<T> * kLanes<T>; }

  FLAXLAP_INLINE T* Row(int64_t i) const { return data + i * stride; }

  FLAXLAP_INLINE S operator()(int64_t i, int64_t j) const {
    if constexpr (kComplex) {
      return {Row(i)[j], Row(i)[half + j]};
    } else {
      return Row(i)[j];
    }
  }

  // Returns the 1-norm of an entry, by which LAPACK chooses pivots too.
  FLAXLAP_INLINE T Size(int64_t i, int64_t j) const {
    return kComplex ? std::abs(Row(i)[j]) + std::abs(Row(i)[half + j]) : std::abs(Row(i)[j]);
  }

  // Returns the same for a vector of entries, from column j on.
  FLAXLAP_INLINE Vector<T> Sizes(int64_t i, int64_t j) const {
    const Vector<T> real = Abs<T>(Load(Row(i) + j));
    return kComplex ? real + Abs<T>(Load(Row(i) + half + j)) : real;
  }

  void SetToIdentity() const {
    SetToZero();
    for (int64_t i = 0; i < n; ++i) Row(i)[i] = 1;
  }

  FLAXLAP_INLINE void Set(int64_t i, int64_t j, S entry) const {
    Row(i)[j] = std::real(entry);
    if constexpr (kComplex) Row(i)[half + j] = entry.imag();
  }

  void SetToZero() const { std::fill_n(data, n * stride, T(0)); }

  // Read and Write copy the real parts from and to an array without padding.
  void Read(const T* from) const {
    for (int64_t i = 0; i < n; ++i) CopyPadded(from + i * n, n, Row(i));
  }

  void Write(T* to) const {
    for (int64_t i = 0; i < n; ++i, to += n)
      ForVectors<T>(n, [&](int64_t j, auto part) { Store(to + j, Load(Row(i) + j), part); });
  }

  void CopyTo(const Square other) const { std::copy_n(data, n * stride, other.data); }

  FLAXLAP_INLINE void Swap(int64_t i, int64_t other) const {
    for (int64_t j = 0; j < stride; j += kLanes<T>) {
      const Vector<T> entries = Load(Row(i) + j);
      Store(Row(i) + j, Load(Row(other) + j));
      Store(Row(other) + j, entries);
    }
  }

  void SwapColumns(int64_t j, int64_t other) const {
    for (T* part = data; part < Row(n); part += half) std::swap(part[j], part[other]);
  }

  // Returns the row, from c on, with the largest entry in column c.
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

  // Subtracts a multiple of another row from row i, in the vectors that hold the columns from `start` on.
  FLAXLAP_INLINE void Subtract(int64_t i, S factor, int64_t other, int64_t start) const {
    T *const to = Row(i), *const from = Row(other);
    for (int64_t j = VectorStart(start); j < n; j += kLanes<T>) {
      if constexpr (kComplex) {
        const Vector<T> x = Load(from + j), y = Load(from + half + j);
        Store(to + j, Load(to + j) - factor.real() * x + factor.imag() * y);
        Store(to + half + j, Load(to + half + j) - factor.real() * y - factor.imag() * x);
      } else {
        Store(to + j, Load(to + j) - factor * Load(from + j));
      }
    }
  }

  // Subtracts factors(i, c) times row c from row i, for each c in `rows`, but only in the vector at column j.
  FLAXLAP_INLINE void SubtractRows(int64_t i, const Square factors, Range rows, int64_t j) const {
    const auto add = [&](Numbers<T>& sum, int64_t c) FLAXLAP_INLINE_LAMBDA {
      const S factor = factors(i, c);
      const Vector<T> x = Load(Row(c) + j);
      sum.real += std::real(factor) * x;
      if constexpr (kComplex) {
        const Vector<T> y = Load(Row(c) + half + j);
        sum.real -= factor.imag() * y;
        sum.imaginary += factor.real() * y + factor.imag() * x;
      }
    };
    const Numbers<T> sum = SumOver<T>(rows, add);
    Store(Row(i) + j, Load(Row(i) + j) - sum.real);
    if constexpr (kComplex) Store(Row(i) + half + j, Load(Row(i) + half + j) - sum.imaginary);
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

  // Inverts the upper triangle of `a`.
  void SetToInverseOfUpper(const Square a) const {
    SetToIdentity();
    for (int64_t i = n - 1; i >= 0; --i) {
      for (int64_t j = VectorStart(i); j < n; j += kLanes<T>)
        SubtractRows(i, a, {i + 1, std::min(n, j + kLanes<T>)}, j);
      Divide(i, a(i, i));
    }
  }
};

// Returns the powers of two that bring the magnitudes nearest to 1. They and their inverses are normal.
template <class T>
FLAXLAP_INLINE Vector<T> ScalesFor(Vector<T> magnitudes) {
  constexpr Word<T> kExponentUnit = Word<T>{1} << (std::numeric_limits<T>::digits - 1);
  const Vector<T> lowest = Vector<T>{} + std::numeric_limits<T>::min(), highest = T(1) / lowest;
  const Vector<T> clipped = Larger<T>(lowest, magnitudes > highest ? highest : magnitudes);
  return T(1) / (Vector<T>)(((Bits<T>)clipped + kExponentUnit / 2) & -kExponentUnit);
}

// Sums logarithms, but takes only a few: it multiplies their arguments for as long as that stays in range.
class SumOfLogarithms {
 public:
  FLAXLAP_INLINE void AddLogarithmOf(double x) {
    const double product = product_ * x;
    if (product > 1e-200 && product < 1e200) {
      product_ = product;
    } else {
      sum_ += std::log(x);
    }
  }

  double Total() const { return sum_ + std::log(product_); }

 private:
  double sum_ = 0, product_ = 1;
};

// The inverse of a matrix A as two triangular factors: A^-1 = Q upper lower P. Row i of P A is row order[i]
// of A, and Q swaps the column `weakest` with the last one. inverses.py does the same in XLA, and says why
// the factors are kept apart.
template <class T, class S>
class SplitInverse {
 public:
  const Square<T, S> upper, lower;
  std::vector<int64_t> order;
  int64_t weakest = 0;
  S sign = 0;
  T logarithm = 0;  // This is log |det A|.

  SplitInverse(Square<T, S> upper, Square<T, S> lower)
      : upper(upper),
        lower(lower),
        order(upper.n),
        row_scales_(upper.half),
        late_scales_(upper.half),
        column_scales_(upper.half) {}

  // Sets the factors to those of `a`, which it overwrites.
  void Set(const Square<T, S> a) {
    const int64_t n = a.n, last = n - 1;
    Equilibrate(a);
    // Row pivoting puts a small pivot last if two rows nearly agree, but not if two columns do.
    a.CopyTo(lower);
    Eliminate(a);
    weakest = SmallestPivot(a);
    if (weakest != last) {
      lower.CopyTo(a);
      a.SwapColumns(weakest, last);
      std::swap(column_scales_[weakest], column_scales_[last]);
      Eliminate(a);
      sign = -sign;
    }
    FindDeterminant(a);
    InvertLower();
    upper.SetToInverseOfUpper(a);
    for (int64_t i = 0; i < n; ++i) upper.Scale(i, column_scales_[i]);
  }

  // Sets `upper` to the whole inverse of `a`, which it overwrites.
  void SetWhole(const Square<T, S> a) {
    const int64_t n = a.n;
    Equilibrate(a);
    Eliminate(a);
    FindDeterminant(a);
    InvertLower();
    for (int64_t i = n - 1; i >= 0; --i) {
      for (int64_t j = 0; j < n; j += kLanes<T>) lower.SubtractRows(i, a, {i + 1, n}, j);
      lower.Divide(i, a(i, i));
      for (int64_t j = 0; j < n; ++j) upper.Set(i, order[j], column_scales_[i] * lower(i, j));
    }
  }

 private:
  static int64_t SmallestPivot(const Square<T, S> a) {
    int64_t smallest = 0;
    for (int64_t c = 1; c < a.n; ++c) smallest = a.Size(c, c) < a.Size(smallest, smallest) ? c : smallest;
    return smallest;
  }

  // Finds the powers of two that bring the largest entry of each row nearest to 1.
  static void FindRowScales(const Square<T, S> a, T* scales) {
    for (int64_t i = 0; i < a.n; ++i) {
      Vector<T> largest = {};
      for (int64_t j = 0; j < a.half; j += kLanes<T>) largest = Larger<T>(largest, a.Sizes(i, j));
      scales[i] = Largest<T>(largest);
    }
    for (int64_t i = 0; i < a.half; i += kLanes<T>) Store(scales + i, ScalesFor<T>(Load(scales + i)));
  }

  static void FindColumnScales(const Square<T, S> a, T* scales) {
    for (int64_t j = 0; j < a.half; j += kLanes<T>) {
      Vector<T> largest = {};
      for (int64_t i = 0; i < a.n; ++i) largest = Larger<T>(largest, a.Sizes(i, j));
      Store(scales + j, ScalesFor<T>(largest));
    }
  }

  static T Spread(const T* scales, int64_t n) {
    T smallest = scales[0], largest = scales[0];
    for (int64_t i = 1; i < n; ++i) {
      smallest = std::min(smallest, scales[i]);
      largest = std::max(largest, scales[i]);
    }
    return largest / smallest;
  }

  // Scales the columns and then the rows to a largest entry near 1, so that units do not choose the pivots.
  // Rows of unlike units are also scaled first, as inverses.py explains.
  void Equilibrate(const Square<T, S> a) {
    constexpr T kLikeSize = 16;
    T *const rows = row_scales_.data(), *const columns = column_scales_.data();
    FindColumnScales(a, columns);
    FindRowScales(a, rows);
    if (Spread(rows, a.n) > std::max(Spread(columns, a.n), kLikeSize)) {
      for (int64_t i = 0; i < a.n; ++i) a.Scale(i, rows[i]);
      FindColumnScales(a, columns);
    } else {
      std::fill_n(rows, a.n, T(1));
    }
    for (T* part = a.data; part < a.Row(a.n); part += a.half) {
      for (int64_t j = 0; j < a.half; j += kLanes<T>) Store(part + j, Load(part + j) * Load(columns + j));
    }
    FindRowScales(a, late_scales_.data());
    for (int64_t i = 0; i < a.n; ++i) {
      rows[i] *= late_scales_[i];
      a.Scale(i, late_scales_[i]);
    }
  }

  // Makes `a` upper triangular with row pivoting. It sets `order`, and `sign` to that permutation's. The
  // multipliers wait in `upper` for InvertLower.
  void Eliminate(const Square<T, S> a) {
    const Square<T, S> multipliers = upper;
    for (int64_t i = 0; i < a.n; ++i) order[i] = i;
    multipliers.SetToZero();
    sign = 1;
    for (int64_t c = 0; c < a.n; ++c) {
      const int64_t best = a.PivotRow(c);
      if (best != c) {
        a.Swap(c, best);
        multipliers.Swap(c, best);
        std::swap(order[c], order[best]);
        sign = -sign;
      }
      const S pivot = a(c, c);
      if (pivot == S(0)) continue;
      for (int64_t i = c + 1; i < a.n; ++i) {
        const S multiplier = a(i, c) / pivot;
        multipliers.Set(i, c, multiplier);
        a.Subtract(i, multiplier, c, c);
      }
    }
  }

  // Takes the pivots of an eliminated matrix into `sign` and `logarithm`, and undoes the scaling there.
  void FindDeterminant(const Square<T, S> a) {
    SumOfLogarithms sum;
    for (int64_t c = 0; c < a.n; ++c) {
      const T size = std::abs(a(c, c));
      if (size == 0) {
        sign = 0;
        logarithm = -std::numeric_limits<T>::infinity();
        return;
      }
      sign *= a(c, c) / size;
      sum.AddLogarithmOf(static_cast<double>(size) / row_scales_[order[c]] / column_scales_[c]);
    }
    logarithm = sum.Total();
  }

  // Sets `lower` to all that was done to the rows: their scaling, and then the elimination.
  void InvertLower() {
    const Square<T, S> multipliers = upper;
    lower.SetToZero();
    for (int64_t i = 0; i < lower.n; ++i) lower.Row(i)[i] = row_scales_[order[i]];
    for (int64_t i = 1; i < lower.n; ++i) {
      for (int64_t j = 0; j < i; j += kLanes<T>) lower.SubtractRows(i, multipliers, {j, i}, j);
    }
  }

  std::vector<T> row_scales_, late_scales_, column_scales_;
};
