// The cross term. One row of one sample is a task.

template <class T>
void Run(const InnerCall<T>& call, Tasks& tasks) {
  const int64_t rows = call.rows, features = call.features, slots = call.slots;
  const bool repeats = call.right.shared;
  const int64_t right_features = repeats ? 1 : features;
  Scratch scratch;
  T* const total = scratch.Take<T>(Padded<T>(features))[0];
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / rows, row = task % rows;
      const T* left = RowOf(call.left, call.batch, sample, row, features);
      const T* right = call.right.at(call.batch, sample) + row * right_features;
      std::fill_n(total, Padded<T>(features), T(0));
      for (int64_t k = 0; k < slots; ++k) {
        const T *a = left + k * rows * features, *b = right + k * rows * right_features;
        const Vector<T> repeated = Vector<T>{} + *b;
        ForVectors<T>(features, [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
          Store(total + i, Load(total + i) + Load(a + i, part) * (repeats ? repeated : Load(b + i, part)));
        });
      }
      std::copy_n(total, features, RowOf(call.out, call.batch, sample, row, features));
    }
  }
}
