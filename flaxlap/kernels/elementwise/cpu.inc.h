// The elementwise jet. The dense kernel ends with the same steps, on a product that is still in cache.

// The function and the results at one row of one sample.
template <class T>
struct Activation {
  int64_t slots, features, slot_stride;
  const T *first, *second, *diagonal, *gram;
  const bool* keep;
  T *out_jacobian, *out_laplacian;

  template <class Call>
  Activation(const Call& call, int64_t features, int64_t sample, int64_t row)
      : slots(call.slots), features(features), slot_stride(call.rows * features) {
    auto at = [&](const auto& array, int64_t row_size) {
      return array ? array.at(call.batch, sample) + (array.shared ? 0 : row * row_size) : nullptr;
    };
    first = at(call.first, features);
    second = at(call.second, features);
    keep = at(call.keep, features);
    diagonal = at(call.diagonal, slots);
    gram = second ? at(call.gram, slots * slots) : nullptr;
    out_jacobian = at(call.out_jacobian, features);
    out_laplacian = at(call.out_laplacian, features);
  }
};

// squares = sum_kl G_kl y_k y_l, from the lower triangle, for the rows of `y` from `top` on.
template <class T>
void SumGramSquares(const Activation<T>& g, Panels<T> y, int64_t top, T* squares) {
  const int64_t slots = g.slots;
  for (int64_t column = 0; column < g.features; column += kPanel<T>) {
    const T* panel = y.at(top, column);
    ForTiles<T>(slots, g.features - column, [&](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
      const T* lines[kTileRows];
      for (int m = 0; m < kTileRows; ++m) lines[m] = g.gram + std::min(row + m, slots - 1) * slots;
      tile.Add(lines, panel, kPanel<T>, 0, row);
      tile.Each([](int, int, Vector<T>& sum) FLAXLAP_INLINE_LAMBDA { sum += sum; });
      tile.Add(lines, panel, kPanel<T>, row, row + std::size(tile.sums));
      const T* own = panel + row * kPanel<T>;
      Vector<T> total[kTileVectors] = {};
      tile.Each([&](int m, int n, Vector<T> sum)
                    FLAXLAP_INLINE_LAMBDA { total[n / kLanes<T>] += sum * Load(own + m * kPanel<T> + n); });
      T* to = squares + column;
      constexpr int kVectors = sizeof tile.sums[0] / kVectorBytes;
      FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) {
        Store(to + n * kLanes<T>, Load(to + n * kLanes<T>) + total[n]);
      }
    });
  }
}

// Writes the row's results. jacobian(slot, column, part) and laplacian(column, part) load its input, and
// add_gram_squares(squares) is called for a full metric. `work` holds two padded rows.
template <class T, class Jacobian, class Laplacian, class GramSquares>
FLAXLAP_INLINE void Activate(const Activation<T> g, T* work, Jacobian jacobian, Laplacian laplacian,
                             GramSquares add_gram_squares) {
  const int64_t features = g.features;
  if (!g.first) {
    for (int64_t k = 0; k < g.slots; ++k) {
      T* out = g.out_jacobian + k * g.slot_stride;
      ForVectors<T>(features, [&](int64_t i, auto part) { Store(out + i, jacobian(k, i, part), part); });
    }
    ForVectors<T>(features,
                  [&](int64_t i, auto part) { Store(g.out_laplacian + i, laplacian(i, part), part); });
    return;
  }
  T *squares = work, *kept = work + Padded<T>(features);
  std::fill_n(squares, Padded<T>(features), T(0));
  if (g.keep) {
    std::fill_n(kept, Padded<T>(features), T(0));
    for (int64_t i = 0; i < features; ++i) kept[i] = g.keep[i];
  }
  auto masked = [&](int64_t i, Vector<T> v)
                    FLAXLAP_INLINE_LAMBDA { return g.keep ? (Load(kept + i) != 0 ? v : Vector<T>{}) : v; };
  if (g.gram) add_gram_squares(squares);
  for (int64_t k = 0; k < g.slots; ++k) {
    T* out = g.out_jacobian + k * g.slot_stride;
    const T weight = g.diagonal ? g.diagonal[k] : T(1);
    ForVectors<T>(features, [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
      const Vector<T> y = jacobian(k, i, part);
      if (!g.gram) Store(squares + i, Load(squares + i) + weight * y * y);
      Store(out + i, masked(i, Load(g.first + i, part) * y), part);
    });
  }
  ForVectors<T>(features, [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
    Vector<T> total = laplacian(i, part);
    if (g.second) total += Load(g.second + i, part) * Load(squares + i);
    Store(g.out_laplacian + i, masked(i, total), part);
  });
}

template <class T>
void Run(const ElementwiseCall<T>& call, Tasks& tasks) {
  const int64_t features = call.features, slots = call.slots;
  Scratch scratch;
  auto [work, packed] =
      scratch.Take<T>(2 * Padded<T>(features), call.gram ? Panels<T>::Size(slots, features) : 0);
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / call.rows, row = task % call.rows;
      const Activation<T> g(call, features, sample, row);
      const T* jacobian = call.jacobian.at(call.batch, sample) + row * features;
      const T* laplacian = call.laplacian ? call.laplacian.at(call.batch, sample) + row * features : nullptr;
      const Panels<T> panels{packed, slots};
      Activate(
          g, work,
          [=](int64_t k, int64_t i, auto part)
              FLAXLAP_INLINE_LAMBDA { return Load(jacobian + k * g.slot_stride + i, part); },
          [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
            return laplacian ? Load(g.first + i, part) * Load(laplacian + i, part) : Vector<T>{};
          },
          [&](T* squares) {
            for (int64_t k = 0; k < slots; ++k) panels.SetRow(k, jacobian + k * g.slot_stride, features);
            SumGramSquares(g, panels, 0, squares);
          });
    }
  }
}
