#include "flaxlap/_src/kernels/row_sums/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/row_sums/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const RowSumsCall<T>& c, int64_t) {
  return {c.batch.count() * c.slots, c.rows * (c.picks + 1.0) * c.features * 8};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(row_sums, flaxlap::RowSumsCall);
