#include <complex>

#include "flaxlap/_src/kernels/factors/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/factors/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const MatrixCall<T>& c, int64_t) {
  return {c.batch.count() * c.matrices, 4.0 * c.size * (c.size + 8) * (c.size + 8)};
}

template <class T>
Work Divide(const GramCall<T>& c, int64_t) {
  return {c.batch.count(), 4.0 * c.size * (c.size + 8) * (c.size + 8)};
}

template <class T>
Work Divide(const ColumnSizesCall<T>& c, int64_t) {
  return {c.batch.count(), 64.0 * c.rows * (c.columns + 16)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(inverse, flaxlap::InverseCall);
FLAXLAP_CPU_HANDLER(split_inverse, flaxlap::SplitInverseCall);
FLAXLAP_CPU_HANDLER(column_sizes, flaxlap::ColumnSizesCall);
FLAXLAP_CPU_HANDLER(rotation, flaxlap::RotationCall);
FLAXLAP_CPU_HANDLER(elimination, flaxlap::EliminationCall);
