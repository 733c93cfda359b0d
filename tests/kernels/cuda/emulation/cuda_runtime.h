// Stands in for CUDA's header, so that the kernels' own source runs on the host under the sanitizers.
//
// Each thread of a block is a host thread. Only __syncthreads and __syncwarp order memory, as on a GPU,
// so TSan reports a missing one. Two blocks run at once, so it also sees blocks that write to one place.
// Shared memory is a heap block of the exact size, filled with NaN.
#ifndef TESTS_KERNELS_CUDA_EMULATION_CUDA_RUNTIME_H_
#define TESTS_KERNELS_CUDA_EMULATION_CUDA_RUNTIME_H_

#include <math.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

// TSan's own; null in other builds.
extern "C" __attribute__((weak)) void AnnotateIgnoreSyncBegin(const char*, int);
extern "C" __attribute__((weak)) void AnnotateIgnoreSyncEnd(const char*, int);

using std::min;

struct dim3 {
  unsigned x, y, z;
};
inline thread_local dim3 threadIdx, blockIdx, blockDim;

namespace emulation {

inline constexpr unsigned kMostLanes = 64, kMaxThreads = 1024, kBlocksAtOnce = 2;
inline constexpr size_t kDefaultSharedBytes = 48 * 1024;
// The device, which main.cc sets.
inline unsigned lanes;
inline size_t most_shared_bytes;

// TSan keeps one clock for a pthread barrier, so a thread that wakes late would seem to follow what others
// did before their next wait. Alternating between two prevents that.
class Barrier {
 public:
  explicit Barrier(unsigned threads) : waits_(threads) {
    for (pthread_barrier_t& barrier : barriers_) pthread_barrier_init(&barrier, nullptr, threads);
  }
  ~Barrier() {
    for (pthread_barrier_t& barrier : barriers_) pthread_barrier_destroy(&barrier);
  }

  void Wait() { pthread_barrier_wait(&barriers_[waits_[threadIdx.x % waits_.size()]++ % 2]); }

  void WaitWithoutOrderingMemory() {
    if (AnnotateIgnoreSyncBegin) AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    Wait();
    if (AnnotateIgnoreSyncEnd) AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  }

 private:
  pthread_barrier_t barriers_[2];
  std::vector<uint64_t> waits_;
};

struct Warp {
  Barrier barrier{lanes}, shuffle{lanes};
  std::atomic<double> values[2][kMostLanes] =
      {};  // shuffles alternate between the two, so one wait is enough
};

// Runs blocks one after another.
struct Multiprocessor {
  Multiprocessor(unsigned threads, size_t bytes) : barrier(threads), warps(threads / lanes), shared(bytes) {}

  Barrier barrier;
  std::deque<Warp> warps;
  std::vector<unsigned char> shared;
};

inline thread_local Multiprocessor* here;
inline thread_local unsigned shuffles;
inline std::map<void*, size_t> shared_limits;

inline void* SharedMemory() { return here->shared.data(); }

inline void Run(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  std::deque<Multiprocessor> processors;
  std::vector<std::thread> running;
  for (unsigned first = 0; first < min(blocks, kBlocksAtOnce); ++first) {
    Multiprocessor* processor = &processors.emplace_back(threads, shared_bytes);
    for (unsigned thread = 0; thread < threads; ++thread) {
      running.emplace_back([=, &kernel] {
        here = processor;
        threadIdx.x = thread, blockDim.x = threads;
        for (blockIdx.x = first; blockIdx.x < blocks; blockIdx.x += kBlocksAtOnce) {
          if (thread == 0) std::fill(here->shared.begin(), here->shared.end(), 0xff);
          here->barrier.Wait();
          kernel();
          here->barrier.Wait();
        }
      });
    }
  }
  for (std::thread& thread : running) thread.join();
}

}  // namespace emulation

#define warpSize static_cast<int>(emulation::lanes)

inline void __syncthreads() { emulation::here->barrier.Wait(); }
inline void __syncwarp() { emulation::here->warps[threadIdx.x / emulation::lanes].barrier.Wait(); }

// For whole warps. A double holds a float or an int exactly.
template <class T>
T __shfl_xor_sync(unsigned, T value, int bits) {
  emulation::Warp& warp = emulation::here->warps[threadIdx.x / emulation::lanes];
  const unsigned lane = threadIdx.x % emulation::lanes;
  std::atomic<double>* values = warp.values[emulation::shuffles++ % 2];
  values[lane].store(value, std::memory_order_relaxed);
  warp.shuffle.WaitWithoutOrderingMemory();
  return static_cast<T>(values[lane ^ bits].load(std::memory_order_relaxed));
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidConfiguration };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrWarpSize, cudaDevAttrMaxSharedMemoryPerBlockOptin };
using cudaStream_t = struct OpaqueStream*;

inline cudaError_t cudaGetDevice(int* id) { return *id = 0, cudaSuccess; }

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute == cudaDevAttrWarpSize ? emulation::lanes : emulation::most_shared_bytes;
  return cudaSuccess;
}

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidValue ? "invalid argument" : "invalid configuration argument";
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, size_t bytes) {
  if (bytes > emulation::most_shared_bytes) return cudaErrorInvalidValue;
  emulation::shared_limits[reinterpret_cast<void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class Kernel, class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel* kernel, Args... args) {
  using namespace emulation;
  const unsigned blocks = config->gridDim.x, threads = config->blockDim.x;
  if (!blocks || !threads || threads > kMaxThreads || threads % lanes) return cudaErrorInvalidConfiguration;
  const size_t limit =
      shared_limits.emplace(reinterpret_cast<void*>(kernel), kDefaultSharedBytes).first->second;
  if (config->dynamicSmemBytes > limit || !config->stream) return cudaErrorInvalidValue;
  Run(blocks, threads, config->dynamicSmemBytes, [&] { kernel(args...); });
  return cudaSuccess;
}

#endif  // TESTS_KERNELS_CUDA_EMULATION_CUDA_RUNTIME_H_
