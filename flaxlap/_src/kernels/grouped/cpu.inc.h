// The grouped product. One group of one sample is a task. A tile of slots goes through a run of groups, whose
// rows follow each other in memory.

// The run's matrices should stay in the first-level cache.
inline constexpr int64_t kRunBytes = 16 << 10;

template <class T>
void Run(const GroupedCall<T>& call, Tasks& tasks) {
  const int64_t inputs = call.inputs, outputs = call.outputs, stride = Padded<T>(outputs);
  const int64_t in_stride = call.groups * inputs, out_stride = call.groups * outputs;
  const int64_t longest = std::max<int64_t>(1, kRunBytes / (inputs * stride * sizeof(T)));
  Scratch scratch;
  T* const padded = scratch.Take<T>(longest * inputs * stride)[0];
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start, count; task < range.stop; task += count) {
      const int64_t sample = task / call.groups, group = task % call.groups;
      count = std::min({longest, range.stop - task, call.groups - group});
      const T* jacobian = RowOf(call.jacobian, call.batch, sample, group, inputs);
      const T* kernel = RowOf(call.kernel, call.batch, sample, group, inputs * outputs);
      T* out = RowOf(call.out, call.batch, sample, group, outputs);
      if (stride != outputs) {
        for (int64_t f = 0; f < count * inputs; ++f)
          CopyPadded(kernel + f * outputs, outputs, padded + f * stride);
        kernel = padded;
      }
      for (int64_t column = 0; column < outputs; column += kPanel<T>) {
        ForTiles<T>(call.slots, outputs - column, [=](int64_t slot, auto& zero) FLAXLAP_INLINE_LAMBDA {
          for (int64_t g = 0; g < count; ++g) {
            auto tile = zero;
            const T* from[kTileRows];
            T* to[kTileRows];
            for (size_t m = 0; m < std::size(tile.sums); ++m) {
              from[m] = jacobian + (slot + m) * in_stride + g * inputs;
              to[m] = out + (slot + m) * out_stride + g * outputs;
            }
            tile.Add(from, kernel + g * inputs * stride + column, stride, 0, inputs);
            tile.Write(to, column, outputs - column);
          }
        });
      }
    }
  }
}
