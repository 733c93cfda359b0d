// The norm jet. Each line is read from memory once; the further passes find it in cache.

template <class T>
struct Projection {
  T along, square;  // These are mean(y u) and mean(u u).
};

// Writes u = s (x - mean x) into a padded row.
template <class T>
FLAXLAP_INLINE Projection<T> Project(const T* x, const T* unit, T inverse, int64_t features, bool centred,
                                     T* u) {
  T mean = 0;
  if (centred) {
    Vector<T> total = {};
    ForVectors<T>(features, [&](int64_t i, auto part) { total += Load(x + i, part); });
    mean = Sum<T>(total) / features;
  }
  Vector<T> along = {}, square = {};
  ForVectors<T>(features, [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
    Store(u + i, inverse * (Load(x + i, part) - mean));
    const Vector<T> v = Load(u + i, part);  // The lanes past the end are zero.
    along += Load(unit + i, part) * v;
    square += v * v;
  });
  return {Sum<T>(along) / features, Sum<T>(square) / features};
}

template <class T, bool kCentred>
void Run(const NormCallOf<T, kCentred>& call, Tasks& tasks) {
  const int64_t features = call.features, slot_stride = call.rows * features;
  Scratch scratch;
  const auto rows = scratch.Take<T>(Padded<T>(features), Padded<T>(features));
  T *const u = rows[0], *const total = rows[1];
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      auto at = [&](const auto& array, int64_t row_size) {
        return RowOf(array, call.batch, task / call.rows, task % call.rows, row_size);
      };
      const T *jacobian = at(call.jacobian, features), *unit = at(call.unit, features),
              *scale = at(call.scale, features);
      const T *diagonal = at(call.diagonal, call.slots), *laplacian = at(call.laplacian, features);
      const T inverse = *at(call.inverse, 1);
      T *out = at(call.out_jacobian, features), *out_laplacian = at(call.out_laplacian, features);
      auto scaled = [=](int64_t i, auto part, Vector<T> v)
                        FLAXLAP_INLINE_LAMBDA { return scale ? Load(scale + i, part) * v : v; };

      T spread = 0;
      std::fill_n(total, Padded<T>(features), T(0));
      if (laplacian) spread = -Project(laplacian, unit, inverse, features, kCentred, total).along;
      for (int64_t k = 0; k < call.slots; ++k, jacobian += slot_stride, out += slot_stride) {
        const Projection<T> p = Project(jacobian, unit, inverse, features, kCentred, u);
        const T weight = diagonal ? diagonal[k] : T(1), pull = -2 * weight * p.along;
        spread += weight * (3 * p.along * p.along - p.square);
        ForVectors<T>(features, [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
          const Vector<T> v = Load(u + i);
          Store(total + i, Load(total + i) + pull * v);
          Store(out + i, scaled(i, part, v - p.along * Load(unit + i, part)), part);
        });
      }
      ForVectors<T>(features, [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
        Store(out_laplacian + i, scaled(i, part, Load(total + i) + spread * Load(unit + i, part)), part);
      });
    }
  }
}
