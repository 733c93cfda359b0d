// What the kernels of every instruction set share: the queue of tasks and scratch memory.
#ifndef FLAXLAP_KERNELS_CPU_WORKERS_H_
#define FLAXLAP_KERNELS_CPU_WORKERS_H_

// All standard headers come before any instruction set is switched on, so that their code stays portable.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <limits>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "flaxlap/_src/kernels/runtime/batched.h"

// GCC on Windows does not align the stack for vectors of more than 16 bytes, yet spills them with aligned
// moves, so AVX code would crash there. MinGW therefore gets only the portable kernels.
#if defined(__x86_64__) && !defined(__MINGW32__) && !defined(__CYGWIN__)
#define FLAXLAP_HAS_AVX_KERNELS
#endif

#define FLAXLAP_INLINE inline __attribute__((always_inline))
#define FLAXLAP_INLINE_LAMBDA __attribute__((always_inline))
#define FLAXLAP_UNROLL _Pragma("GCC unroll 8")

namespace flaxlap::cpu {

struct Range {
  int64_t start = 0, stop = 0;
};

// A call's tasks, cut into one share for each thread.
class Shares {
 public:
  Shares() = default;
  Shares(int64_t tasks, int64_t shares, int64_t step) : shares_(shares), step_(step) {
    for (int64_t i = 0; i < shares; ++i) {
      shares_[i].next = tasks * i / shares;
      shares_[i].stop = tasks * (i + 1) / shares;
    }
  }

  int64_t size() const { return shares_.size(); }

  // Takes the next tasks of a share. The range is empty once the share is used up.
  Range Claim(int64_t number) {
    Share& share = shares_[number];
    const int64_t start = std::min(share.next.fetch_add(step_, std::memory_order_relaxed), share.stop);
    return {start, std::min(start + step_, share.stop)};
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t stop;
  };
  std::vector<Share> shares_;
  int64_t step_ = 0;
};

// One thread's view of a call's tasks: its own share, then what is left of the others. It holds its first
// range already.
class Tasks {
 public:
  Tasks(Shares& shares, int64_t own) : shares_(shares), own_(own) { Claim(); }

  bool Next(Range& range) {
    if (started_) Claim();
    started_ = true;
    range = held_;
    return range.start < range.stop;
  }

  int64_t claimed() const { return claimed_; }

 private:
  void Claim() {
    for (held_ = {}; used_up_ < shares_.size(); ++used_up_) {
      held_ = shares_.Claim((own_ + used_up_) % shares_.size());
      if (held_.start < held_.stop) break;
    }
    claimed_ += held_.stop - held_.start;
  }

  Shares& shares_;
  const int64_t own_;
  Range held_;
  int64_t used_up_ = 0, claimed_ = 0;
  bool started_ = false;
};

// Returns where a row of `size` elements starts, or null for an absent operand.
template <class T>
FLAXLAP_INLINE T* RowOf(const Batched<T>& array, const Batch& batch, int64_t sample, int64_t row,
                        int64_t size) {
  if (!array) return nullptr;
  T* start = batch.rank > 1 ? array.at(batch, sample) : array.data + sample * array.strides[0];
  return array.shared ? start : start + row * size;
}

// Aligned memory that a thread keeps between calls. One thread has one Scratch at a time.
class Scratch {
 public:
  ~Scratch();

  // Returns arrays of the given sizes. It may be called only once.
  template <class T, class... Sizes>
  std::array<T*, sizeof...(Sizes)> Take(Sizes... sizes) {
    char* next = Reserve((Rounded(sizes * sizeof(T)) + ...));
    return {reinterpret_cast<T*>(std::exchange(next, next + Rounded(sizes * sizeof(T))))...};
  }

 private:
  static size_t Rounded(size_t bytes) { return (bytes + 63) / 64 * 64; }
  static char* Reserve(size_t bytes);
};

// Returns 0 for portable code, 1 for AVX2 and 2 for AVX-512.
int ChosenInstructionSet();

// Returns the share of the tasks with which this thread starts. A core takes the same share in each call, so
// it finds in its own cache what the last kernel wrote.
int64_t OwnShare();

// Asks the system to back a large array with huge pages. This is only a hint, and changes no contents.
void PreferHugePages(void* start, size_t bytes);

}  // namespace flaxlap::cpu

#endif  // FLAXLAP_KERNELS_CPU_WORKERS_H_
