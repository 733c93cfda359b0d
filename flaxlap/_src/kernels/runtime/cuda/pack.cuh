// Sixteen bytes of a row: the widest access that one thread can make.
#ifndef FLAXLAP_KERNELS_CUDA_PACK_CUH_
#define FLAXLAP_KERNELS_CUDA_PACK_CUH_

#include <cstdint>

#include "flaxlap/_src/kernels/runtime/batched.h"
#include "flaxlap/_src/kernels/runtime/cuda/vendor.cuh"

namespace flaxlap::cuda {

template <class T>
inline constexpr int kPack = 16 / sizeof(T);

template <class T>
struct alignas(16) Pack {
  T items[kPack<T>];

  __device__ T& operator[](int i) { return items[i]; }
  __device__ const T& operator[](int i) const { return items[i]; }
};

template <class Int>
FLAXLAP_HOST_DEVICE constexpr Int CeilDiv(Int a, int64_t b) {
  return (a + static_cast<Int>(b) - 1) / static_cast<Int>(b);
}

template <class Int>
FLAXLAP_HOST_DEVICE constexpr Int RoundUp(Int a, int multiple) {
  return CeilDiv(a, multiple) * multiple;
}

// Tells whether every row of these arrays is a whole number of aligned packs.
template <class T, class... Arrays>
bool HasWholePacks(int64_t row_length, const Arrays&... arrays) {
  return row_length % kPack<T> == 0 && (... && (reinterpret_cast<uintptr_t>(arrays.data) % 16 == 0));
}

template <class T>
__device__ __forceinline__ Pack<T> LoadAligned(const T* from) {
  return *reinterpret_cast<const Pack<T>*>(from);
}

// Loads the first `count` items, then zeros. With kWhole, a positive count means a whole aligned pack.
template <bool kWhole, class T>
__device__ __forceinline__ Pack<T> Load(const T* from, int count) {
  Pack<T> pack = {};
  if constexpr (kWhole) {
    if (count > 0) pack = LoadAligned(from);
  } else {
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      if (i < count) pack[i] = from[i];
    }
  }
  return pack;
}

template <bool kWhole, class T>
__device__ __forceinline__ void Store(T* to, int count, const Pack<T>& pack) {
  if constexpr (kWhole) {
    if (count > 0) *reinterpret_cast<Pack<T>*>(to) = pack;
  } else {
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      if (i < count) to[i] = pack[i];
    }
  }
}

}  // namespace flaxlap::cuda

#endif  // FLAXLAP_KERNELS_CUDA_PACK_CUH_
