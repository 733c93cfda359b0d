#include "flaxlap/_src/kernels/attention/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/attention/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const AttentionCall<T>& c, int64_t) {
  return {c.batch.count() * c.heads,
          (c.slots + 1.0) * 3 * (c.queries + 8) * (c.keys + 8) * (c.depth + c.value_depth)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(attention, flaxlap::AttentionCall);
