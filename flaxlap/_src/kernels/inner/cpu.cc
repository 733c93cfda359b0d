#include "flaxlap/_src/kernels/inner/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/inner/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const InnerCall<T>& c, int64_t) {
  return {c.batch.count() * c.rows, c.slots * c.features * 8.0};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(inner, flaxlap::InnerCall);
