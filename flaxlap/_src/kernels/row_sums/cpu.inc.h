// Sums of picked rows. One slot of one sample is a task.

template <class T>
void Run(const RowSumsCall<T>& call, Tasks& tasks) {
  const int64_t sources = call.sources, picks = call.picks, features = call.features;
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / call.slots, slot = task % call.slots;
      const T* from = RowOf(call.jacobian, call.batch, sample, slot, sources * features);
      const int32_t* table = call.table.at(call.batch, sample);
      T* out = RowOf(call.out, call.batch, sample, slot, call.rows * features);
      for (int64_t row = 0; row < call.rows; ++row, table += picks, out += features) {
        ForVectors<T>(features, [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
          Vector<T> total = {};
          for (int64_t m = 0; m < picks; ++m) {
            if (table[m] >= 0 && table[m] < sources) total += Load(from + table[m] * features + i, part);
          }
          Store(out + i, total, part);
        });
      }
    }
  }
}
