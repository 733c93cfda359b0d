// The steps of the elementwise jet. The dense kernel ends with them too, on a product that is still in cache.
// Both take a row one panel of columns at a time, so that g' and the sums of squares stay in registers.

// Tells whether a Gram matrix is zero off its diagonal. It remembers the last one, which rows often share.
template <class T>
class DiagonalGrams {
 public:
  bool Has(const T* gram, int64_t slots) {
    if (gram == last_) return verdict_;
    last_ = gram;
    // Each run lies between two diagonal entries. A NaN stays in the sum.
    for (const T* run = gram + 1; run < gram + slots * slots; run += slots + 1) {
      Vector<T> total = {};
      ForVectors<T>(
          slots, [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA { total += Abs<T>(Load(run + i, part)); });
      if (Sum<T>(total) != 0) return verdict_ = false;
    }
    return verdict_ = true;
  }

 private:
  const T* last_ = nullptr;
  bool verdict_ = false;
};

// The function and the results at one row of one sample.
template <class T>
struct Activation {
  int64_t slots, slot_stride, diagonal_stride = 1;
  const T *first, *second, *prescale, *diagonal, *gram;
  const bool* keep;
  T *out_jacobian, *out_laplacian;
  const T *laplacian_offset = nullptr, *residual = nullptr;
  T residual_scale = 1;

  template <class Call>
  FLAXLAP_INLINE Activation(const Call& call, int64_t features, int64_t sample, int64_t row,
                            DiagonalGrams<T>& diagonals)
      : slots(call.slots), slot_stride(call.rows * features) {
    first = RowOf(call.first, call.batch, sample, row, features);
    second = RowOf(call.second, call.batch, sample, row, features);
    prescale = RowOf(call.prescale, call.batch, sample, row, features);
    keep = RowOf(call.keep, call.batch, sample, row, features);
    diagonal = RowOf(call.diagonal, call.batch, sample, row, slots);
    gram = second ? RowOf(call.gram, call.batch, sample, row, slots * slots) : nullptr;
    if (gram && diagonals.Has(gram, slots)) {
      diagonal = std::exchange(gram, nullptr);
      diagonal_stride = slots + 1;
    }
    out_jacobian = RowOf(call.out_jacobian, call.batch, sample, row, features);
    out_laplacian = RowOf(call.out_laplacian, call.batch, sample, row, features);
  }
};

// One panel of a row's input.
template <class T>
struct Strip {
  int64_t column, columns;
  const T* jacobian;
  int64_t slot_stride;  // Under a full metric this must be kPanel.
  const T* laplacian;   // This may be null.
};

// Multiplies each slot of a packed panel by the prescale. ActivateVectors does so to the Laplacian.
template <class T>
void Prescale(const Activation<T>& g, int64_t column, int64_t columns, T* panel) {
  ForVectors<T>(columns, [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
    const Vector<T> factor = Load(g.prescale + column + i, part);
    for (T* at = panel + i; at < panel + g.slots * kPanel<T>; at += kPanel<T>) Store(at, factor * Load(at));
  });
}

// Adds sum_kl G_kl y_k y_l to the squares. G is symmetric, so its lower triangle is enough.
template <class T>
void AddGramSquares(const Activation<T>& g, const Strip<T>& y, T* squares) {
  const int64_t slots = g.slots;
  const T *const gram = g.gram, *const panel = y.jacobian;
  ForTiles<T>(slots, y.columns, [=](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
    const T* lines[kTileRows];
    for (size_t m = 0; m < std::size(tile.sums); ++m) lines[m] = gram + (row + m) * slots;
    tile.Add(lines, panel, kPanel<T>, 0, row);
    tile.Each([](int, int, Vector<T>& sum) FLAXLAP_INLINE_LAMBDA { sum += sum; });
    tile.Add(lines, panel, kPanel<T>, row, row + std::size(tile.sums));
    const T* own = panel + row * kPanel<T>;
    Vector<T> total[kTileVectors] = {};
    tile.Each([&](int m, int n, Vector<T> sum)
                  FLAXLAP_INLINE_LAMBDA { total[n / kLanes<T>] += sum * Load(own + m * kPanel<T> + n); });
    constexpr int kVectors = sizeof tile.sums[0] / kVectorBytes;
    FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) {
      Store(squares + n * kLanes<T>, Load(squares + n * kLanes<T>) + total[n]);
    }
  });
}

// Writes kVectors vectors of the results, from column `at` of the strip on.
template <class T, int kVectors, class Lanes>
FLAXLAP_INLINE void ActivateVectors(const Activation<T>& g, const Strip<T>& y, int64_t at, Lanes part,
                                    const T* gram_squares) {
  auto each = [](auto body) FLAXLAP_INLINE_LAMBDA {
    FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) body(n, n * kLanes<T>);
  };
  const int64_t column = y.column + at, slots = g.slots, in_stride = y.slot_stride, stride = g.slot_stride;
  const T *in = y.jacobian + at, *const diagonal = g.diagonal, *const residual = g.residual;
  const T residual_scale = g.residual_scale;
  const int64_t diagonal_stride = g.diagonal_stride;
  const bool masks = g.keep;
  T* const out = g.out_jacobian;
  Vector<T> first[kVectors], squares[kVectors] = {}, kept[kVectors] = {};
  each([&](int n, int i) FLAXLAP_INLINE_LAMBDA {
    first[n] = g.first ? Load(g.first + column + i, part) : Vector<T>{} + 1;
    if (masks) kept[n] = LoadFlags<T>(g.keep + column + i, part);
  });
  for (int64_t k = 0, place = column; k < slots; ++k, in += in_stride, place += stride) {
    const T weight = diagonal ? diagonal[k * diagonal_stride] : T(1);
    each([&](int n, int i) FLAXLAP_INLINE_LAMBDA {
      const Vector<T> x = Load(in + i, part);
      squares[n] += weight * x * x;
      Vector<T> scaled = first[n] * x;
      if (masks) scaled = kept[n] != 0 ? scaled : Vector<T>{};
      if (residual) scaled += residual_scale * Load(residual + place + i, part);
      Store(out + place + i, scaled, part);
    });
  }
  each([&](int n, int i) FLAXLAP_INLINE_LAMBDA {
    Vector<T> total = y.laplacian ? Load(y.laplacian + at + i, part) : Vector<T>{};
    if (g.laplacian_offset) total += Load(g.laplacian_offset + column + i, part);
    if (g.prescale) total *= Load(g.prescale + column + i, part);
    // An absent Laplacian is left alone, since zero times an infinity would be NaN.
    if (y.laplacian || g.laplacian_offset) total *= first[n];
    if (g.second)
      total += Load(g.second + column + i, part) * (g.gram ? Load(gram_squares + at + i) : squares[n]);
    if (masks) total = kept[n] != 0 ? total : Vector<T>{};
    Store(g.out_laplacian + column + i, total, part);
  });
}

template <class T>
FLAXLAP_INLINE void Activate(const Activation<T>& g, const Strip<T>& y) {
  T squares[kPanel<T>];
  if (g.gram) {
    std::fill_n(squares, kPanel<T>, T(0));
    AddGramSquares(g, y, squares);
  }
  if (y.columns == kPanel<T>) return ActivateVectors<T, kTileVectors>(g, y, 0, Whole{}, squares);
  ForVectors<T>(y.columns, [&](int64_t at, auto part)
                               FLAXLAP_INLINE_LAMBDA { ActivateVectors<T, 1>(g, y, at, part, squares); });
}
