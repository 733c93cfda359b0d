#include "flaxlap/_src/kernels/dense/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/dense/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(DenseCall<T>& c, int64_t available) {
  // Fewer lines would read the kernel from the second-level cache for every few tiles.
  constexpr int64_t kLinesPerRange = 48;
  const int64_t lines = c.slots + (c.out_laplacian ? 1 : 0), depth = c.inputs + c.side_inputs;
  const Work rows{c.batch.count() * c.rows,
                  1.0 * lines * c.outputs * (depth + 16 + (c.gram ? c.slots / 2 : 0))};
  // Each thread packs the columns that it multiplies by. With few lines to repay that, threads split the
  // columns in place of the rows.
  constexpr int64_t kManyLines = 192, kNarrowestSlice = 64;
  const int64_t threads = rows.Threads(available);
  if (rows.tasks * c.slots < kManyLines * threads)
    c.slices = std::clamp<int64_t>(c.outputs / kNarrowestSlice, 1, threads);
  return {rows.tasks * c.slices, rows.cost / c.slices, std::max<int64_t>(1, kLinesPerRange / lines)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(dense, flaxlap::DenseCall);
FLAXLAP_CPU_HANDLER(product, flaxlap::ProductCall);
