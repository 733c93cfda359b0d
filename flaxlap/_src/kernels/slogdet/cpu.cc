#include <complex>

#include "flaxlap/_src/kernels/slogdet/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/slogdet/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

template <class T>
Work Divide(const SlogdetCall<T>& c, int64_t) {
  const int products = c.matrix_imag ? 4 : 1;
  return {c.batch.count() * c.matrices, products * (c.slots + 4.0) * c.size * (c.size + 8) * (c.size + 8)};
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(slogdet, flaxlap::SlogdetCall);
