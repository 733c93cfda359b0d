#include "flaxlap/_src/kernels/elementwise/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/elementwise/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const ElementwiseCall<T>& c, int64_t) {
  return {c.batch.count() * c.rows, (c.slots + 1.0) * c.features * (16 + (c.gram ? c.slots / 2 : 0))};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(elementwise, flaxlap::ElementwiseCall);
