#include "flaxlap/_src/kernels/norm/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/norm/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const NormCall<T>& c, int64_t) {
  return {c.batch.count() * c.rows, (c.slots + 1.0) * c.features * 24};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(layer_norm, flaxlap::LayerNormCall);
FLAXLAP_CPU_HANDLER(rms_norm, flaxlap::RmsNormCall);
