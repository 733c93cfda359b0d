#include <complex>

#include "flaxlap/_src/kernels/factors/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/factors/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const MatrixCall<T>& c, int64_t) {
  return {c.batch.count() * c.matrices, 4.0 * c.size * (c.size + 8) * (c.size + 8)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(inverse, flaxlap::InverseCall);
FLAXLAP_CPU_HANDLER(split_inverse, flaxlap::SplitInverseCall);
FLAXLAP_CPU_HANDLER(orthonormal, flaxlap::OrthonormalCall);
FLAXLAP_CPU_HANDLER(cholesky, flaxlap::CholeskyCall);
