// Stands in for CUDA's asynchronous copies. The destination holds NaN from the start of a copy until the
// wait, so a kernel that reads it too early, or still reads the old contents, is wrong here too.
#ifndef TESTS_KERNELS_CUDA_EMULATION_CUDA_PIPELINE_PRIMITIVES_H_
#define TESTS_KERNELS_CUDA_EMULATION_CUDA_PIPELINE_PRIMITIVES_H_

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

namespace emulation {

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

inline thread_local std::vector<Copy> open_copies;
inline thread_local std::vector<std::vector<Copy>> committed_copies;

}  // namespace emulation

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  if ((reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % bytes) {
    std::fputs("misaligned asynchronous copy\n", stderr);
    std::abort();
  }
  std::memset(to, 0xff, bytes);
  emulation::open_copies.push_back({to, from, bytes});
}

inline void __pipeline_commit() { emulation::committed_copies.emplace_back().swap(emulation::open_copies); }

inline void __pipeline_wait_prior(size_t newest) {
  auto& groups = emulation::committed_copies;
  for (; groups.size() > newest; groups.erase(groups.begin())) {
    for (const emulation::Copy& copy : groups.front()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

#endif  // TESTS_KERNELS_CUDA_EMULATION_CUDA_PIPELINE_PRIMITIVES_H_
