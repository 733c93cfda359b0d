// Pointers into arrays with leading batch axes. They are plain data, so that a GPU kernel can take them by
// value.
#ifndef FLAXLAP_KERNELS_BATCHED_H_
#define FLAXLAP_KERNELS_BATCHED_H_

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define FLAXLAP_HOST_DEVICE __host__ __device__
#else
#define FLAXLAP_HOST_DEVICE
#endif

namespace flaxlap {

inline constexpr int kMaxBatchRank = 4;  // op.py sends deeper nests of vmap to XLA.

inline constexpr int kAnyRank = -1;  // A call with this rank reads its buffers as flat arrays.

struct Batch {
  int rank = 0;
  int64_t sizes[kMaxBatchRank] = {1, 1, 1, 1};

  FLAXLAP_HOST_DEVICE int64_t count() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
};

template <class T>
struct Batched {
  T* data = nullptr;  // This is null for an absent operand.
  int64_t strides[kMaxBatchRank] = {};
  bool shared = false;  // This tells whether the axis that Reader::OrOne marked has size 1.

  FLAXLAP_HOST_DEVICE explicit operator bool() const { return data != nullptr; }

  // Returns the start of one sample, numbered in row-major order, or null for an absent operand.
  FLAXLAP_HOST_DEVICE T* at(const Batch& batch, int64_t sample) const {
    if (data == nullptr) return nullptr;
    int64_t offset = 0;
    for (int axis = kMaxBatchRank - 1; axis > 0; --axis) {
      if (axis >= batch.rank) continue;
      offset += sample % batch.sizes[axis] * strides[axis];
      sample /= batch.sizes[axis];
    }
    return data + offset + sample * strides[0];
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_BATCHED_H_
