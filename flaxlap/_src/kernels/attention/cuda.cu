// The attention jet on a GPU. A block takes some queries of one head through the slots, and keeps the
// derivatives of their scores in registers and shared memory.
//
// The Laplacian is one more slot: the same linear map of L, plus the products of Jacobians that the
// slots before it have summed.
#include <algorithm>
#include <cmath>

#include "flaxlap/_src/kernels/attention/call.h"
#include "flaxlap/_src/kernels/attention/many_keys.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"

namespace flaxlap::cuda::attention {

// A team of threads shares some queries. Each member takes every 16th key, then one pack of the result.
// Bit 1 of the lane picks the team: shared memory serves 16-byte loads twice as fast when each lane's
// neighbour in bit 0 or in bit 1 wants the same address.
constexpr int kTeam = 16, kMemberBits = 0b11101;
constexpr int kMaxKeys = 4 * kTeam;
// All heads together may be so wide. Offsets within a block then fit an int.
constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxThreads = 256;
// With at most so many queries for each thread, two whole blocks fit a multiprocessor without spilling.
#if __CUDA_ARCH__ >= 900
constexpr int kRowsInHalfTheRegisters = 4;
#else
constexpr int kRowsInHalfTheRegisters = 3;
#endif

template <class T>
constexpr int kChunk = kTeam * kPack<T>;  // So much of a depth axis is in shared memory at once.
template <class T>
constexpr int kStride = kChunk<T> + kPack<T>;  // The padding spreads rows over the banks.

struct Plan {
  int queries;  // Each block takes so many.
  int keys, padded_keys;
  int depth, step, value_step;  // The steps lead from one query or key to the next.
  int query_tiles, value_chunks;
};

// One block's part of a Jacobian, followed by its part of the Laplacian.
template <class T>
struct Slots {
  T *jacobian, *laplacian;
  int64_t step;

  __device__ T* At(int64_t slot, int64_t slots) const {
    return slot == slots ? laplacian : jacobian ? jacobian + slot * step : nullptr;
  }
};

// Where a block's data is. It is kept in shared memory, which leaves the registers to the products.
template <class T>
struct alignas(16) Places {
  const T *query, *key, *diagonal;
  Slots<const T> query_slots, key_slots, value_slots, bias_slots;
  Slots<T> out_slots;
  int queries, columns;
};

template <class T>
struct Shared {
  Places<T>& places;
  T *query, *query_slot;     // [queries, kStride]
  T *key, *key_slot;         // [padded_keys, kStride]
  T *value, *value_slot;     // [padded_keys, kStride]
  T *probabilities, *moved;  // [queries, padded_keys]

  __device__ explicit Shared(const Plan& plan)
      : places(*SharedMemory<Places<T>>()),
        query(reinterpret_cast<T*>(&places + 1)),
        query_slot(query + plan.queries * kStride<T>),
        key(query_slot + plan.queries * kStride<T>),
        key_slot(key + plan.padded_keys * kStride<T>),
        value(key_slot + plan.padded_keys * kStride<T>),
        value_slot(value + plan.padded_keys * kStride<T>),
        probabilities(value_slot + plan.padded_keys * kStride<T>),
        moved(probabilities + plan.queries * plan.padded_keys) {}

  FLAXLAP_HOST_DEVICE static int Items(const Plan& plan) {
    return (2 * plan.queries + 4 * plan.padded_keys) * kStride<T> + 2 * plan.queries * plan.padded_keys;
  }
  static int Bytes(const Plan& plan) { return sizeof(Places<T>) + Items(plan) * sizeof(T); }
};

// Starts to copy one chunk of `rows` rows, of which `columns` items are left. Zeros fill the last pack.
template <bool kWhole, class T>
__device__ __forceinline__ void Stage(T* to, const T* from, int rows, int step, int columns) {
  const int column = threadIdx.x % kTeam * kPack<T>;
  if (column >= columns) return;
#pragma unroll 1
  for (int row = threadIdx.x / kTeam; row < rows; row += blockDim.x / kTeam) {
    if constexpr (kWhole) {
      StartCopy<kPack<T>>(to + (row * kStride<T> + column), from + (row * step + column));
    } else {
      Store<true>(to + (row * kStride<T> + column), 1,
                  Load<false>(from + (row * step + column), columns - column));
    }
  }
}

// Adds q' k + q k' to `scores` and q' k' to `crossed`, over `depth` staged columns.
template <class T, int kRows, int kKeys>
__device__ __forceinline__ void MultiplyScores(const Shared<T>& shared, int first_row,
                                               const int (&keys)[kKeys], int depth, T (&scores)[kRows][kKeys],
                                               T (&crossed)[kRows][kKeys]) {
#pragma unroll 1
  for (int d = 0; d < depth; d += kPack<T>) {
    Pack<T> k[kKeys], k_slot[kKeys];
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      k[j] = LoadAligned(shared.key + keys[j] * kStride<T> + d);
      k_slot[j] = LoadAligned(shared.key_slot + keys[j] * kStride<T> + d);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const Pack<T> q = LoadAligned(shared.query + (first_row + i) * kStride<T> + d);
      const Pack<T> q_slot = LoadAligned(shared.query_slot + (first_row + i) * kStride<T> + d);
#pragma unroll
      for (int c = 0; c < kPack<T>; ++c) {
#pragma unroll
        for (int j = 0; j < kKeys; ++j) {
          scores[i][j] += q_slot[c] * k[j][c];
          crossed[i][j] += q_slot[c] * k_slot[j][c];
          scores[i][j] += q[c] * k_slot[j][c];
        }
      }
    }
  }
}

// Adds P' v + P v' to `mixed` and P' v' to `crossed`, for the pack at `column`.
template <class T, int kRows>
__device__ __forceinline__ void MultiplyValues(const Shared<T>& shared, int first_row, int column, int keys,
                                               Pack<T> (&mixed)[kRows], Pack<T> (&crossed)[kRows]) {
#pragma unroll 1
  for (int j = 0; j < keys; j += kPack<T>) {
    Pack<T> p[kRows], moved[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      p[i] = LoadAligned(shared.probabilities + (first_row + i) * keys + j);
      moved[i] = LoadAligned(shared.moved + (first_row + i) * keys + j);
    }
#pragma unroll
    for (int c = 0; c < kPack<T>; ++c) {
      const Pack<T> v = LoadAligned(shared.value + (j + c) * kStride<T> + column);
      const Pack<T> v_slot = LoadAligned(shared.value_slot + (j + c) * kStride<T> + column);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
#pragma unroll
        for (int e = 0; e < kPack<T>; ++e) {
          mixed[i][e] += moved[i][c] * v[e];
          crossed[i][e] += moved[i][c] * v_slot[e];
          mixed[i][e] += p[i][c] * v_slot[e];
        }
      }
    }
  }
}

// Fills in the block's places and what no slot changes. Returns the thread's scores that can vary, as
// bit i * kKeys + j.
template <class T, int kRows, int kKeys, bool kWhole>
__device__ __forceinline__ unsigned Prepare(const AttentionCall<T>& call, const Plan& plan,
                                            const Shared<T>& shared, int first_row, int member) {
  unsigned block = blockIdx.x;
  auto take = [&block](unsigned count) -> int64_t {
    const unsigned index = block % count;
    block /= count;
    return index;
  };
  const int64_t first_column = take(plan.value_chunks) * kChunk<T>;
  const int64_t first_query = take(plan.query_tiles) * plan.queries;
  const int64_t head = take(call.heads), sample = block;
  const int queries = min(call.queries - first_query, int64_t{plan.queries});
  const int columns = min(call.value_depth - first_column, int64_t{kChunk<T>});
  const int64_t key_offset = head * plan.depth, query_offset = first_query * plan.step + key_offset;
  const int64_t value_offset = head * call.value_depth + first_column;
  const int64_t out_offset = first_query * plan.value_step + value_offset;
  auto at = [&](const auto& array, int64_t offset) {
    return array ? array.at(call.batch, sample) + offset : nullptr;
  };
  auto scores_at = [&](const auto& array) {
    return at(array, ((array.shared ? 0 : head) * call.queries + first_query) * plan.keys);
  };

  if (threadIdx.x == 0) {
    Places<T>& places = shared.places;
    places.query = at(call.query, query_offset);
    places.key = at(call.key, key_offset);
    places.diagonal = at(call.diagonal, 0);
    places.query_slots = {at(call.query_jacobian, query_offset), at(call.query_laplacian, query_offset),
                          call.queries * plan.step};
    places.key_slots = {at(call.key_jacobian, key_offset), at(call.key_laplacian, key_offset),
                        call.keys * plan.step};
    places.value_slots = {at(call.value_jacobian, value_offset), at(call.value_laplacian, value_offset),
                          call.keys * plan.value_step};
    places.bias_slots = {scores_at(call.bias_jacobian), scores_at(call.bias_laplacian),
                         (call.bias_jacobian.shared ? 1 : call.heads) * call.queries * call.keys};
    places.out_slots = {at(call.out_jacobian, out_offset), at(call.out_laplacian, out_offset),
                        call.queries * plan.value_step};
    places.queries = queries, places.columns = columns;
  }
  for (int i = threadIdx.x * kPack<T>; i < Shared<T>::Items(plan); i += blockDim.x * kPack<T>) {
    Store<true>(shared.query + i, 1, Pack<T>{});
  }
  __syncthreads();

  Stage<kWhole>(shared.value, at(call.value, value_offset), plan.keys, plan.value_step, columns);
  const T* probabilities = scores_at(call.probabilities);
  const bool* mask = scores_at(call.mask);
  unsigned varies = 0;
#pragma unroll
  for (int bit = 0; bit < kRows * kKeys; ++bit) {
    const int row = first_row + bit / kKeys, key = member + bit % kKeys * kTeam;
    if (row >= queries || key >= plan.keys) continue;
    shared.probabilities[row * plan.padded_keys + key] = probabilities[row * plan.keys + key];
    if (!mask || mask[row * plan.keys + key]) varies |= 1u << bit;
  }
  return varies;
}

// A thread has kRows queries and kKeys keys.
template <class T, int kRows, int kKeys, bool kWhole>
__global__ void FLAXLAP_LAUNCH_BOUNDS(kMaxThreads,
                                      sizeof(T) == 4 && kWhole && kRows <= kRowsInHalfTheRegisters ? 2 : 1)
    Kernel(const AttentionCall<T> call, const Plan plan, const T scale) {
  const Shared<T> shared(plan);
  const Places<T>& places = shared.places;
  const int lane = threadIdx.x % (2 * kTeam), member = lane / 4 * 2 + lane % 2;
  const int first_row = (threadIdx.x / (2 * kTeam) * 2 + lane / 2 % 2) * kRows;
  const unsigned varies = Prepare<T, kRows, kKeys, kWhole>(call, plan, shared, first_row, member);
  int keys[kKeys];  // A thread past the last key repeats it, and drops the result.
#pragma unroll
  for (int j = 0; j < kKeys; ++j)
    keys[j] = j + 1 < kKeys ? member + j * kTeam : min(member + j * kTeam, plan.keys - 1);
  auto has_key = [&](int j) { return j + 1 < kKeys || member + j * kTeam < plan.keys; };

  auto stage_scores = [&](int64_t slot, int d) {
    const int left = plan.depth - d;
    Stage<kWhole>(shared.query_slot, places.query_slots.At(slot, call.slots) + d, places.queries, plan.step,
                  left);
    Stage<kWhole>(shared.key_slot, places.key_slots.At(slot, call.slots) + d, plan.keys, plan.step, left);
    if (slot > 0 && plan.depth <= kChunk<T>) return;  // Shared memory still holds q and k.
    Stage<kWhole>(shared.query, places.query + d, places.queries, plan.step, left);
    Stage<kWhole>(shared.key, places.key + d, plan.keys, plan.step, left);
  };
  stage_scores(0, 0);

  T score_bend[kRows][kKeys] = {};
  Pack<T> out_bend[kRows] = {};
  for (int64_t slot = 0; slot <= call.slots; ++slot) {
    const bool is_laplacian = slot == call.slots;

    // The values of this slot arrive during its scores, and the next scores' operands during its values.
    T scores[kRows][kKeys] = {}, crossed[kRows][kKeys] = {};
    FinishCopies();
    Stage<kWhole>(shared.value_slot, places.value_slots.At(slot, call.slots), plan.keys, plan.value_step,
                  places.columns);
    for (int d = 0; d < plan.depth; d += kChunk<T>) {
      if (d > 0) {
        stage_scores(slot, d);
        FinishCopies();
      }
      MultiplyScores(shared, first_row, keys, min(plan.depth - d, kChunk<T>), scores, crossed);
      FinishCopies();
    }
    if (!is_laplacian) stage_scores(slot + 1, 0);

    const T weight = is_laplacian ? T{0} : places.diagonal ? places.diagonal[slot] : T{1};
    const T* bias = places.bias_slots.At(slot, call.slots);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = (first_row + i) * plan.padded_keys;
      T p[kKeys], mean = 0;
#pragma unroll
      for (int j = 0; j < kKeys; ++j) {
        T score = is_laplacian ? score_bend[i][j] : T{0};
        if (varies >> (i * kKeys + j) & 1) {
          score += scale * scores[i][j] + (bias ? bias[(first_row + i) * plan.keys + keys[j]] : T{0});
          score_bend[i][j] += 2 * scale * weight * crossed[i][j];
        }
        scores[i][j] = score;
        p[j] = shared.probabilities[row + keys[j]];
        if (has_key(j)) mean += p[j] * score;
      }
      mean = SumOverLanes(mean, kMemberBits);
#pragma unroll
      for (int j = 0; j < kKeys; ++j) {
        const T shift = scores[i][j] - mean;
        score_bend[i][j] += weight * shift * shift;
        if (has_key(j)) shared.moved[row + keys[j]] = p[j] * shift;
      }
    }
    SyncWarp();

    const int column = member * kPack<T>;
    Pack<T> mixed[kRows] = {}, mixed_crossed[kRows] = {};
    MultiplyValues(shared, first_row, column, plan.padded_keys, mixed, mixed_crossed);
    T* out = places.out_slots.At(slot, call.slots);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int e = 0; e < kPack<T>; ++e) {
        if (is_laplacian) mixed[i][e] += out_bend[i][e];
        out_bend[i][e] += 2 * weight * mixed_crossed[i][e];
      }
      if (first_row + i >= places.queries) continue;
      Store<kWhole>(out + ((first_row + i) * plan.value_step + column), places.columns - column, mixed[i]);
    }
  }
}

template <int kRows, int kKeys, class T>
ffi::Error RunWithTile(const AttentionCall<T>& call, const Device& device, bool whole) {
  const int warp_rows = kRows * device.lanes / kTeam;
  Plan plan;
  plan.keys = call.keys, plan.padded_keys = RoundUp(plan.keys, kPack<T>);
  plan.depth = call.depth, plan.step = call.heads * call.depth,
  plan.value_step = call.heads * call.value_depth;
  plan.queries = kMaxThreads / kTeam * kRows;
  while (plan.queries > 0 && Shared<T>::Bytes(plan) > device.shared_bytes) plan.queries -= warp_rows;
  if (plan.queries == 0) return many_keys::Run(call, device, whole);
  plan.query_tiles = CeilDiv(call.queries, plan.queries);
  plan.queries = RoundUp(CeilDiv(call.queries, plan.query_tiles), warp_rows);
  plan.value_chunks = CeilDiv(call.value_depth, kChunk<T>);
  const Grid grid = {call.batch.count() * call.heads * plan.query_tiles * plan.value_chunks,
                     plan.queries / kRows * kTeam, Shared<T>::Bytes(plan)};
  return Launch(whole ? Kernel<T, kRows, kKeys, true> : Kernel<T, kRows, kKeys, false>, grid, device, call,
                plan, static_cast<T>(1 / std::sqrt(call.depth)));
}

template <class T>
ffi::Error Run(const AttentionCall<T>& call, const Device& device) {
  if (call.heads * std::max(call.depth, call.value_depth) > kMaxWidth) return TooLarge("features");
  const bool whole = HasWholePacks<T>(call.depth, call.query, call.query_jacobian, call.query_laplacian,
                                      call.key, call.key_jacobian, call.key_laplacian) &&
                     HasWholePacks<T>(call.value_depth, call.value, call.value_jacobian, call.value_laplacian,
                                      call.out_jacobian, call.out_laplacian);
  if (call.keys > kMaxKeys) return many_keys::Run(call, device, whole);
  if (call.keys <= kTeam) return RunWithTile<4, 1>(call, device, whole);
  if (call.keys <= 2 * kTeam) return RunWithTile<3, 2>(call, device, whole);
  if (call.keys <= 3 * kTeam) return RunWithTile<3, 3>(call, device, whole);
  return RunWithTile<2, 4>(call, device, whole);
}

}  // namespace flaxlap::cuda::attention

FLAXLAP_CUDA_HANDLER(attention, flaxlap::AttentionCall, flaxlap::cuda::attention::Run);
