// The slogdet jet on a GPU. A block inverts one matrix in shared memory, then streams the slots past it.
//
// Near a node, A^-1 J loses accuracy if the particles are the rows of A; factors/inverses.py says why. The
// last pivot is then the smallest, and the kernel works on A E and J E, which have the same traces. E
// subtracts a combination of the other columns from the last one, so that only that pivot is left there. This
// gathers the large part of M in one row. If another pivot is the smallest, E is the identity.
#include <algorithm>

#include "flaxlap/_src/kernels/runtime/cuda/block.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/launch.cuh"
#include "flaxlap/_src/kernels/runtime/cuda/pack.cuh"
#include "flaxlap/_src/kernels/slogdet/call.h"

namespace flaxlap::cuda::slogdet {

constexpr int kMaxSize = 64;
constexpr int kTile = 4;
// Three blocks of float32, or two of float64, fill the registers of a multiprocessor.
template <class T>
constexpr int kMaxThreads = sizeof(T) == 4 ? 288 : 256;

// A thread computes two mirrored tiles of M = A^-1 J for one slot, so that tr(M M) needs no exchange.
struct Plan {
  int size, tiles, pairs;
  int stride;  // The distance between rows in shared memory.
  int slots;   // A block takes so many slots at once.
  int slot_stride;
  int copy_count;  // Each copy from device memory moves so many items.

  FLAXLAP_HOST_DEVICE int matrix() const { return size * stride; }
};

template <class T>
struct Shared {
  T* inverse;    // It is transposed: item (i, j) is at [j * stride + i].
  T* jacobians;  // [slots, size, stride]
  T* pivot_row;
  T* pivot_column;  // After the elimination, this is the combination that E subtracts.
  T *row_scales, *column_scales;
  T* traces;  // [slots, tiles]
  T* scratch;
  int* swaps;
  int* is_reduced;  // This tells whether E differs from the identity.

  __device__ explicit Shared(const Plan& plan)
      : inverse(SharedMemory<T>()),
        jacobians(inverse + plan.matrix()),
        pivot_row(jacobians + plan.slots * plan.slot_stride),
        pivot_column(pivot_row + plan.size),
        row_scales(pivot_column + plan.size),
        column_scales(row_scales + plan.size),
        traces(column_scales + plan.size),
        scratch(traces + plan.slots * plan.tiles),
        swaps(reinterpret_cast<int*>(scratch + kMaxThreads<T> / kFewestLanes)),
        is_reduced(swaps + plan.size) {}

  static int Bytes(const Plan& plan) {
    const int items = plan.matrix() + plan.slots * plan.slot_stride + 4 * plan.size + plan.slots * plan.tiles;
    return (items + kMaxThreads<T> / kFewestLanes) * sizeof(T) + (plan.size + 1) * sizeof(int);
  }
};

// Finds the scales that would bring the largest item of each column, and then of each row, to 1. With them,
// units do not choose the pivots.
template <class T>
__device__ void FindScales(const Plan& plan, const Shared<T>& shared) {
  const int size = plan.size, thread = threadIdx.x;
  T largest = 0;
  if (thread < size) {
#pragma unroll 1
    for (int i = 0; i < size; ++i) largest = fmax(largest, fabs(shared.inverse[thread * plan.stride + i]));
    shared.column_scales[thread] = 1 / largest;
  }
  __syncthreads();
  if (thread < size) {
    largest = 0;
#pragma unroll 1
    for (int j = 0; j < size; ++j) {
      largest = fmax(largest, shared.column_scales[j] * fabs(shared.inverse[j * plan.stride + thread]));
    }
    shared.row_scales[thread] = 1 / largest;
  }
  __syncthreads();
}

// Returns the row, from `first` on, of the column's largest scaled item. One whole warp calls it.
template <class T>
__device__ int FindPivot(const T* column, const T* row_scales, int first, int size) {
  T largest = -1;
  int row = first;
  for (int i = first + threadIdx.x; i < size; i += Lanes()) {
    const T scaled = row_scales[i] * fabs(column[i]);
    if (scaled > largest) largest = scaled, row = i;
  }
#pragma unroll
  for (int bit = 1; bit < Lanes(); bit *= 2) {
    const T other = FromOtherLane(largest, bit);
    const int other_row = FromOtherLane(row, bit);
    if (other > largest || (other == largest && other_row < row)) largest = other, row = other_row;
  }
  return row;
}

// Inverts A E in place, by Gauss-Jordan elimination with row pivoting. Before the last step, the last column
// holds the combination that defines E. To apply E, that step leaves the other rows as they are.
template <class T>
__device__ void Invert(const Plan& plan, const Shared<T>& shared, T* out_sign, T* out_logarithm) {
  const int size = plan.size, stride = plan.stride, thread = threadIdx.x;
  const int own_row = thread % size, first_column = thread / size, columns = blockDim.x / size;
  T* a = shared.inverse;
  T sign = 1, logarithm = 0, smallest = 0;
  for (int p = 0; p < size; ++p) {
    if (thread < Lanes()) {
      const int row = FindPivot(a + p * stride, shared.row_scales, p, size);
      const T pivot = a[p * stride + row];
      const T scaled = shared.row_scales[row] * fabs(pivot) * shared.column_scales[p];
      if (p == 0 || scaled < smallest) smallest = scaled;
      // After a zero pivot the rest is NaN, and the determinant stays zero.
      if (sign != 0) {
        sign *= (row == p ? 1 : -1) * (pivot < 0 ? -1 : pivot == 0 ? 0 : 1);
        logarithm += log(fabs(pivot));
      }
      for (int i = thread; i < size; i += Lanes())
        shared.pivot_column[i] = a[p * stride + (i == row ? p : i)];
      SyncWarp();
      for (int j = thread; j < size; j += Lanes()) {
        shared.pivot_row[j] = (j == p ? T{1} : a[j * stride + row]) / pivot;
        a[j * stride + row] = a[j * stride + p];
      }
      if (thread == 0) {
        shared.swaps[p] = row;
        *shared.is_reduced = p == size - 1 && scaled == smallest;
        shared.row_scales[row] = shared.row_scales[p];
      }
    }
    __syncthreads();
    if (first_column < columns) {
      const T factor = *shared.is_reduced ? T{0} : shared.pivot_column[own_row];
      for (int j = first_column; j < size; j += columns) {
        T& item = a[j * stride + own_row];
        item = own_row == p ? shared.pivot_row[j] : (j == p ? T{0} : item) - factor * shared.pivot_row[j];
      }
    }
    __syncthreads();
  }
  // Swapping rows of a matrix swaps columns of its inverse.
  for (int p = size - 1; p >= 0 && thread < size; --p) {
    T &left = a[p * stride + thread], &right = a[shared.swaps[p] * stride + thread];
    const T kept = left;
    left = right, right = kept;
  }
  if (thread < size && (thread == size - 1 || !*shared.is_reduced)) shared.pivot_column[thread] = 0;
  if (thread == 0) {
    *out_sign = sign == 0 ? T{0} : sign;
    *out_logarithm = logarithm;
  }
}

// Turns the first `count` staged matrices J into J E. A thread takes one row at a time.
template <class T>
__device__ void ReduceLastColumns(const Plan& plan, const Shared<T>& shared, int count) {
#pragma unroll 1
  for (int item = threadIdx.x; item < count * plan.size; item += blockDim.x) {
    const int row = item % plan.size;
    T* items = shared.jacobians + item / plan.size * plan.slot_stride + row * plan.stride;
    T combination = 0;
    // Each row starts at another column, so that neighbouring threads meet different banks.
    int column = row;
#pragma unroll 2
    for (int step = 0; step < plan.size; ++step) {
      combination += shared.pivot_column[column] * items[column];
      column = column + 1 < plan.size ? column + 1 : 0;
    }
    items[plan.size - 1] -= combination;
  }
  __syncthreads();
}

// Starts to copy `count` matrices, `step` apart, into padded rows.
template <int kCount, class T>
__device__ void Stage(const Plan& plan, T* to, const T* from, int64_t step, int count) {
#pragma unroll 1
  for (int item = threadIdx.x * kCount; item < plan.size * plan.size; item += blockDim.x * kCount) {
    T* place = to + item + item / plan.size * (plan.stride - plan.size);
#pragma unroll 1
    for (int s = 0; s < count; ++s) StartCopy<kCount>(place + s * plan.slot_stride, from + s * step + item);
  }
}

template <class T>
struct Strip {
  Pack<T> packs[kTile / kPack<T>];

  __device__ explicit Strip(const T* from) {
#pragma unroll
    for (int p = 0; p < kTile / kPack<T>; ++p) packs[p] = LoadAligned(from + p * kPack<T>);
  }
  __device__ T operator[](int i) const { return packs[i / kPack<T>][i % kPack<T>]; }
};

// Sums M_ij M_ji, and the diagonal of M, over the tile at (top, left).
template <class T>
__device__ void MultiplyTiles(const Plan& plan, const T* inverse, const T* jacobian, int top, int left,
                              T& square, T& trace) {
  T tile[kTile][kTile] = {}, mirror[kTile][kTile] = {};
#pragma unroll 2
  for (int row = 0; row < plan.matrix(); row += plan.stride) {
    const Strip<T> a_top(inverse + row + top), a_left(inverse + row + left);
    const Strip<T> j_top(jacobian + row + top), j_left(jacobian + row + left);
#pragma unroll
    for (int i = 0; i < kTile; ++i) {
#pragma unroll
      for (int j = 0; j < kTile; ++j)
        tile[i][j] += a_top[i] * j_left[j], mirror[i][j] += a_left[j] * j_top[i];
    }
  }
  square = trace = 0;
#pragma unroll
  for (int i = 0; i < kTile; ++i) {
    // The padding of the rows is never written, so what comes of it is dropped.
    if (top + i < plan.size) trace += tile[i][i];
#pragma unroll
    for (int j = 0; j < kTile; ++j) {
      if (top + i < plan.size && left + j < plan.size) square += tile[i][j] * mirror[i][j];
    }
  }
}

template <class T>
__global__ void FLAXLAP_LAUNCH_BOUNDS(kMaxThreads<T>, sizeof(T) == 4 ? 3 : 2)
    Kernel(const SlogdetCall<T> call, const Plan plan) {
  const Shared<T> shared(plan);
  const int thread = threadIdx.x, items = plan.size * plan.size;
  const int64_t sample = blockIdx.x / call.matrices, matrix = blockIdx.x % call.matrices;
  const T* jacobian = call.jacobian.at(call.batch, sample) + matrix * items;
  auto stage = [&](int64_t first) {
    const int count = min(call.slots - first, int64_t{plan.slots});
    const int64_t step = call.matrices * items;
    const T* from = jacobian + first * step;
    if (plan.copy_count == kPack<T>) return Stage<kPack<T>>(plan, shared.jacobians, from, step, count);
    if (plan.copy_count == 2) return Stage<2>(plan, shared.jacobians, from, step, count);
    Stage<1>(plan, shared.jacobians, from, step, count);
  };

  stage(0);
  const T* value = call.matrix.at(call.batch, sample) + matrix * items;
  auto transposed = [&](int item) { return item % plan.size * plan.stride + item / plan.size; };
  for (int item = thread; item < items; item += blockDim.x) shared.inverse[transposed(item)] = value[item];
  __syncthreads();
  FindScales(plan, shared);
  Invert(plan, shared, call.out_sign.at(call.batch, sample) + matrix,
         call.out_logarithm.at(call.batch, sample) + matrix);

  // Neighbouring threads take the same tiles of different slots, and so share their loads of the inverse.
  const int own_slot = thread % plan.slots, pair = thread / plan.slots;
  int top = 0, left = pair;
  while (left >= plan.tiles && top < plan.tiles) left -= plan.tiles - ++top;

  const T* diagonal = call.diagonal.at(call.batch, sample);
  T* out = call.out_jacobian.at(call.batch, sample) + matrix;
  T total = 0;
  for (int64_t first = 0; first < call.slots; first += plan.slots) {
    FinishCopies();
    if (*shared.is_reduced) ReduceLastColumns(plan, shared, min(call.slots - first, int64_t{plan.slots}));
    if (pair < plan.pairs && first + own_slot < call.slots) {
      T square, trace;
      MultiplyTiles(plan, shared.inverse, shared.jacobians + own_slot * plan.slot_stride, top * kTile,
                    left * kTile, square, trace);
      total -= (diagonal ? diagonal[first + own_slot] : T{1}) * (top == left ? square : 2 * square);
      if (top == left) shared.traces[own_slot * plan.tiles + top] = trace;
    }
    __syncthreads();
    if (first + plan.slots < call.slots) stage(first + plan.slots);
    if (thread < plan.slots && first + thread < call.slots) {
      T trace = 0;
#pragma unroll 1
      for (int tile = 0; tile < plan.tiles; ++tile) trace += shared.traces[thread * plan.tiles + tile];
      out[(first + thread) * call.matrices] = trace;
    }
  }

  if (call.laplacian) {
    const T* laplacian = call.laplacian.at(call.batch, sample) + matrix * items;
    for (int item = thread; item < items; item += blockDim.x) {
      // This is an item of A^-1 = E (A E)^-1.
      const T* column = shared.inverse + item / plan.size * plan.stride;
      const int row = item % plan.size;
      total += (column[row] - shared.pivot_column[row] * column[plan.size - 1]) * laplacian[item];
    }
  }
  total = SumOverGroup(total, blockDim.x, shared.scratch);
  if (thread == 0) call.out_laplacian.at(call.batch, sample)[matrix] = total;
}

template <class T>
ffi::Error Run(const SlogdetCall<T>& call, const Device& device) {
  if (call.size > kMaxSize) return TooLarge("rows");
  Plan plan;
  plan.size = call.size;
  plan.tiles = CeilDiv(plan.size, kTile);
  plan.pairs = plan.tiles * (plan.tiles + 1) / 2;
  plan.stride = plan.tiles * kTile;
  // Small matrices spend longer on the inverse, which only more blocks can overlap.
  const int most_threads = plan.pairs < 32 ? 64 : kMaxThreads<T> / device.lanes * device.lanes;
  for (plan.slots = std::min<int64_t>(call.slots, most_threads / plan.pairs); plan.slots > 0; --plan.slots) {
    // With this stride, the eight threads that load together meet different banks.
    const int skew = plan.slots % 2 ? plan.slots : plan.slots < 6 ? 8 / plan.slots : 1;
    plan.slot_stride = RoundUp(plan.matrix(), 8 * kPack<T>) + skew % 8 * kPack<T>;
    if (Shared<T>::Bytes(plan) <= device.shared_bytes) break;
  }
  if (plan.slots == 0) return TooLarge("rows");
  plan.copy_count = kPack<T>;
  const auto address = reinterpret_cast<uintptr_t>(call.jacobian.data) / sizeof(T);
  while (plan.size % plan.copy_count || address % plan.copy_count) plan.copy_count /= 2;
  const int threads = RoundUp(std::max(plan.slots * plan.pairs, plan.size), device.lanes);
  return Launch(Kernel<T>, {call.batch.count() * call.matrices, threads, Shared<T>::Bytes(plan)}, device,
                call, plan);
}

}  // namespace flaxlap::cuda::slogdet

FLAXLAP_CUDA_HANDLER(slogdet, flaxlap::SlogdetCall, flaxlap::cuda::slogdet::Run);
