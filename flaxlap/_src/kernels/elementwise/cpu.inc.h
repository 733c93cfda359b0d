// The elementwise jet. One row of one sample is a task.

#include "flaxlap/_src/kernels/elementwise/activation.inc.h"

template <class T>
void Run(const ElementwiseCall<T>& call, Tasks& tasks) {
  const int64_t features = call.features, slots = call.slots;
  DiagonalGrams<T> diagonals;
  Scratch scratch;
  T* const packed = scratch.Take<T>(call.gram || call.prescale ? slots * kPanel<T> : 0)[0];
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / call.rows, row = task % call.rows;
      const Activation<T> g(call, features, sample, row, diagonals);
      const T* jacobian = RowOf(call.jacobian, call.batch, sample, row, features);
      const T* laplacian = RowOf(call.laplacian, call.batch, sample, row, features);
      for (int64_t column = 0; column < features; column += kPanel<T>) {
        Strip<T> y{column, std::min<int64_t>(kPanel<T>, features - column), jacobian + column, g.slot_stride,
                   laplacian ? laplacian + column : nullptr};
        // The processor's own prefetcher follows only a few streams.
        for (int64_t k = 0; k < slots; ++k) {
          PrefetchPanel(y.jacobian, k * g.slot_stride + 2 * kPanel<T>);
          PrefetchPanel(g.out_jacobian, k * g.slot_stride + column + 2 * kPanel<T>);
        }
        if (g.gram || g.prescale) {
          for (int64_t k = 0; k < slots; ++k)
            CopyPadded(y.jacobian + k * g.slot_stride, y.columns, packed + k * kPanel<T>);
          y.jacobian = packed;
          y.slot_stride = kPanel<T>;
        }
        if (g.prescale) Prescale(g, column, y.columns, packed);
        Activate(g, y);
      }
    }
  }
}
