// The attention jet where the keys do not fit in shared memory. A block takes a few queries of one head
// through the slots, and reads keys and values through the cache.
//
// For the scores each thread has one key and all the queries. For the values it has one query and one pack of
// the result. The Laplacian is one more slot, as in cuda.cu.
#ifndef FLAXLAP_KERNELS_ATTENTION_MANY_KEYS_CUH_
#define FLAXLAP_KERNELS_ATTENTION_MANY_KEYS_CUH_

#include <cmath>

#include "flaxlap/_src/kernels/attention/call.h"
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::attention::many_keys {

constexpr int kThreads = 256;  // A block has so many threads, and takes at most so many keys.
constexpr int kColumns = 64;   // A block computes so many columns of the result.
template <class T>
constexpr int kTeam = kColumns / kPack<T>;  // So many threads share a query.
template <class T>
constexpr int kQueries = kThreads / kTeam<T>;

template <class T, bool kWhole>
__global__ void __launch_bounds__(kThreads) Kernel(const AttentionCall<T> call, const T scale) {
  constexpr int kRows = kQueries<T>;
  T* const probabilities = SharedMemory<T>();  // [kRows, kThreads]
  T* const moved = probabilities + kRows * kThreads;
  T* const means = moved + kRows * kThreads;

  const int64_t chunks = CeilDiv(call.value_depth, kColumns), tiles = CeilDiv(call.queries, kRows);
  const int64_t block = blockIdx.x, first_query = block / chunks % tiles * kRows;
  const int64_t head = block / chunks / tiles % call.heads, sample = block / chunks / tiles / call.heads;
  const int keys = call.keys, depth = call.depth, queries = min(call.queries - first_query, int64_t{kRows});
  const int64_t step = call.heads * depth, value_step = call.heads * call.value_depth;
  const int key = threadIdx.x, row = threadIdx.x / kTeam<T>, member = threadIdx.x % kTeam<T>;
  const int64_t column = block % chunks * kColumns + member * kPack<T>;
  const int columns = row < queries ? min(call.value_depth - column, int64_t{kPack<T>}) : 0;

  auto at = [&](const auto& array) { return array.at(call.batch, sample); };
  auto in_slot = [&](const auto& jacobian, const auto& laplacian, int64_t slot, int64_t size) {
    return slot == call.slots ? at(laplacian) : jacobian ? at(jacobian) + slot * size : nullptr;
  };
  auto score_offset = [&](bool shared) {
    return ((shared ? 0 : head) * call.queries + first_query) * keys + key;
  };

  unsigned varies = 0;
#pragma unroll 1
  for (int i = 0; i < kRows; ++i) {
    const bool exists = i < queries && key < keys;
    probabilities[i * kThreads + key] =
        exists ? at(call.probabilities)[score_offset(false) + i * keys] : T{0};
    if (exists && (!call.mask || at(call.mask)[score_offset(call.mask.shared) + i * keys])) varies |= 1u << i;
  }

  T score_bend[kRows] = {};
  Pack<T> out_bend = {};
  for (int64_t slot = 0; slot <= call.slots; ++slot) {
    const bool is_laplacian = slot == call.slots;
    const T weight = is_laplacian ? T{0} : call.diagonal ? at(call.diagonal)[slot] : T{1};

    T scores[kRows] = {}, crossed[kRows] = {};
    if (key < keys) {
      const int64_t own = key * step + head * depth, first = first_query * step + head * depth;
      const T *k = at(call.key) + own, *q = at(call.query) + first;
      const T* k_slot = in_slot(call.key_jacobian, call.key_laplacian, slot, keys * step) + own;
      const T* q_slot = in_slot(call.query_jacobian, call.query_laplacian, slot, call.queries * step) + first;
#pragma unroll 1
      for (int d = 0; d < depth; d += kPack<T>) {
        const Pack<T> a = Load<kWhole>(k + d, depth - d), a_slot = Load<kWhole>(k_slot + d, depth - d);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const int count = i < queries ? depth - d : 0;
          const Pack<T> b = Load<kWhole>(q + i * step + d, count);
          const Pack<T> b_slot = Load<kWhole>(q_slot + i * step + d, count);
#pragma unroll
          for (int c = 0; c < kPack<T>; ++c) {
            scores[i] += b_slot[c] * a[c] + b[c] * a_slot[c];
            crossed[i] += b_slot[c] * a_slot[c];
          }
        }
      }
    }

    const bool is_shared = is_laplacian ? call.bias_laplacian.shared : call.bias_jacobian.shared;
    const T* bias = in_slot(call.bias_jacobian, call.bias_laplacian, slot,
                            (is_shared ? 1 : call.heads) * call.queries * keys);
    if (bias) bias += score_offset(is_shared);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      T score = is_laplacian ? score_bend[i] : T{0};
      if (varies >> i & 1) {
        score += scale * scores[i] + (bias ? bias[i * keys] : T{0});
        score_bend[i] += 2 * scale * weight * crossed[i];
      }
      scores[i] = score;
      moved[i * kThreads + key] = probabilities[i * kThreads + key] * score;
    }
    __syncthreads();
    T mean = 0;
    for (int j = member; j < keys; j += kTeam<T>) mean += moved[row * kThreads + j];
    mean = SumOverLanes(mean, kTeam<T> - 1);
    if (member == 0) means[row] = mean;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const T shift = scores[i] - means[i];
      score_bend[i] += weight * shift * shift;
      moved[i * kThreads + key] = probabilities[i * kThreads + key] * shift;
    }
    __syncthreads();

    if (columns > 0) {
      const int64_t own = head * call.value_depth + column;
      const T* v = at(call.value) + own;
      const T* v_slot = in_slot(call.value_jacobian, call.value_laplacian, slot, keys * value_step) + own;
      Pack<T> mixed = is_laplacian ? out_bend : Pack<T>{};
      for (int j = 0; j < keys; ++j) {
        const Pack<T> a = Load<kWhole>(v + j * value_step, columns);
        const Pack<T> a_slot = Load<kWhole>(v_slot + j * value_step, columns);
        const T p = probabilities[row * kThreads + j], p_slot = moved[row * kThreads + j];
#pragma unroll
        for (int e = 0; e < kPack<T>; ++e) {
          mixed[e] += p_slot * a[e] + p * a_slot[e];
          out_bend[e] += 2 * weight * p_slot * a_slot[e];
        }
      }
      T* out = in_slot(call.out_jacobian, call.out_laplacian, slot, call.queries * value_step);
      Store<kWhole>(out + (first_query + row) * value_step + own, columns, mixed);
    }
    __syncthreads();
  }
}

template <class T>
ffi::Error Run(const AttentionCall<T>& call, const Device& device, bool whole) {
  if (call.keys > kThreads) return TooLarge("keys");
  const int64_t tiles = CeilDiv(call.queries, kQueries<T>) * CeilDiv(call.value_depth, kColumns);
  const Grid grid = {call.batch.count() * call.heads * tiles, kThreads,
                     (2 * kThreads + 1) * kQueries<T> * int{sizeof(T)}};
  return Launch(whole ? Kernel<T, true> : Kernel<T, false>, grid, device, call,
                static_cast<T>(1 / std::sqrt(call.depth)));
}

}  // namespace flaxlap::cuda::attention::many_keys

#endif  // FLAXLAP_KERNELS_ATTENTION_MANY_KEYS_CUH_
