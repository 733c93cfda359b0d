// The grouped product. One group of one sample is a task.

template <class T>
void Run(const GroupedCall<T>& call, Tasks& tasks) {
  const int64_t slots = call.slots, inputs = call.inputs, outputs = call.outputs, stride = Padded<T>(outputs);
  const int64_t in_stride = call.groups * inputs, out_stride = call.groups * outputs;
  Scratch scratch;
  T* const padded = scratch.Take<T>(inputs * stride)[0];
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / call.groups, group = task % call.groups;
      const T* jacobian = call.jacobian.at(call.batch, sample) + group * inputs;
      const T* kernel = call.kernel.at(call.batch, sample) + group * inputs * outputs;
      T* out = call.out.at(call.batch, sample) + group * outputs;
      if (stride != outputs) {
        for (int64_t f = 0; f < inputs; ++f) CopyPadded(kernel + f * outputs, outputs, padded + f * stride);
        kernel = padded;
      }
      for (int64_t column = 0; column < outputs; column += kPanel<T>) {
        ForTiles<T>(slots, outputs - column, [=](int64_t slot, auto& tile) FLAXLAP_INLINE_LAMBDA {
          const T* lines[kTileRows];
          for (int m = 0; m < kTileRows; ++m) lines[m] = jacobian + std::min(slot + m, slots - 1) * in_stride;
          tile.Add(lines, kernel + column, stride, 0, inputs);
          tile.Each([=](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
            T* to = out + (slot + m) * out_stride + column + n;
            const int64_t left = outputs - column - n;
            left < kLanes<T> ? Store(to, sum, Part{static_cast<int>(left)}) : Store(to, sum);
          });
        });
      }
    }
  }
}
