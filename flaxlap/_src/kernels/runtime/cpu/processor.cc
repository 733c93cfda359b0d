// What the kernels ask of the processor and the system that they run on.
#ifdef __linux__
#include <sched.h>
#include <sys/mman.h>
#endif

#include "flaxlap/_src/kernels/runtime/cpu/workers.h"

namespace flaxlap::cpu {

enum InstructionSet { kPortable, kAvx2, kAvx512 };

static std::atomic<int> highest_allowed{kAvx512};

int ChosenInstructionSet() {
  int best = kPortable;
#ifdef FLAXLAP_HAS_AVX_KERNELS
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) best = kAvx2;
  if (best == kAvx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl"))
    best = kAvx512;
#ifdef FLAXLAP_EMULATE_AVX512
  if (best == kAvx2) best = kAvx512;
#endif
#endif
  return std::min(best, highest_allowed.load());
}

int64_t OwnShare() {
#ifdef __linux__
  return std::max(0, sched_getcpu());
#else
  return 0;
#endif
}

// XLA maps fresh memory for each run of a large program. With ordinary pages, the faults on a Jacobian that
// is written for the first time can take a fifth of the run.
void PreferHugePages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(start);
  const uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace flaxlap::cpu

// The tests call this to allow nothing above portable code (0), AVX2 (1) or AVX-512 (2). It returns the
// instruction set that is now in use.
extern "C" __attribute__((visibility("default"))) int flaxlap_limit_instruction_set(int highest) {
  flaxlap::cpu::highest_allowed = highest;
  return flaxlap::cpu::ChosenInstructionSet();
}
