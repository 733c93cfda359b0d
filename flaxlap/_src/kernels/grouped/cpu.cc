#include "flaxlap/_src/kernels/grouped/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/grouped/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const GroupedCall<T>& c, int64_t) {
  return {c.batch.count() * c.groups, (c.slots + 1.0) * c.outputs * (c.inputs + 16)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(grouped, flaxlap::GroupedCall);
