// Measures the processor's multiply-add peak, for the benchmarks.
#define FLAXLAP_KERNEL "flaxlap/_src/kernels/runtime/cpu/peak.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

// Runs `steps` steps of independent float32 multiply-adds on this thread, and returns their operations.
extern "C" __attribute__((visibility("default"))) int64_t flaxlap_multiply_add(int64_t steps) {
  using namespace flaxlap::cpu;
  constexpr int64_t (*kKernels[])(int64_t) = {portable::MultiplyAdd, avx2::MultiplyAdd, avx512::MultiplyAdd};
  return kKernels[ChosenInstructionSet()](steps);
}
