// The XLA handlers: each checks its buffers, picks an instruction set, and shares the work with XLA's
// threads.
#ifdef __linux__
#include <sched.h>
#endif

#include <memory>
#include <new>
#include <type_traits>

#include "flaxlap/_src/kernels/runtime/cpu/workers.h"
#include "flaxlap/_src/kernels/runtime/operands.h"

namespace flaxlap::cpu {
namespace {

enum InstructionSet { kPortable, kAvx2, kAvx512 };

std::atomic<int> highest_allowed{kAvx512};

int ChosenInstructionSet() {
  int best = kPortable;
#ifdef __x86_64__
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

const Kernels& ChosenKernels() {
#ifdef __x86_64__
  if (ChosenInstructionSet() == kAvx512) return avx512::kKernels;
  if (ChosenInstructionSet() == kAvx2) return avx2::kKernels;
#endif
  return portable::kKernels;
}

// The tasks of one sample, and the cost of one in multiply-adds. A pass over memory counts 16 per element.
struct Work {
  int64_t tasks;
  double cost;
  int64_t grain = 1;  // a thread takes a multiple of this many at once
};

// Fewer lines would read the kernel from the second-level cache for every few tiles.
constexpr int64_t kLinesPerRange = 48;

template <class T>
Work WorkOf(const DenseCall<T>& c) {
  const int64_t lines = c.slots + (c.out_laplacian ? 1 : 0), depth = c.inputs + c.side_inputs;
  return {c.rows, 1.0 * lines * c.outputs * (depth + 16 + (c.gram ? c.slots / 2 : 0)),
          std::max<int64_t>(1, kLinesPerRange / lines)};
}
template <class T>
Work WorkOf(const ElementwiseCall<T>& c) {
  return {c.rows, (c.slots + 1.0) * c.features * (16 + (c.gram ? c.slots / 2 : 0))};
}
template <class T>
Work WorkOf(const GroupedCall<T>& c) {
  return {c.groups, (c.slots + 1.0) * c.outputs * (c.inputs + 16)};
}
template <class T>
Work WorkOf(const InnerCall<T>& c) {
  return {c.rows, c.slots * c.features * 8.0};
}
template <class T>
Work WorkOf(const RowSumsCall<T>& c) {
  return {c.slots, c.rows * (c.picks + 1.0) * c.features * 8};
}
template <class T>
Work WorkOf(const NormCall<T>& c) {
  return {c.rows, (c.slots + 1.0) * c.features * 24};
}
template <class T>
Work WorkOf(const AttentionCall<T>& c) {
  return {c.heads, (c.slots + 1.0) * 3 * (c.queries + 8) * (c.keys + 8) * (c.depth + c.value_depth)};
}
template <class T>
Work WorkOf(const SlogdetCall<T>& c) {
  return {c.matrices, (c.slots + 4.0) * c.size * (c.size + 8) * (c.size + 8)};
}

// Below this many multiply-adds, waking another thread takes longer than the work.
constexpr double kCostPerThread = 1 << 20;
constexpr int64_t kRangesPerThread = 8;

// Each thread packs the columns that it multiplies by. With few lines to repay that, threads split the
// columns in place of the rows. Returns the number of slices.
template <class T>
int64_t SliceColumns(DenseCall<T>& c, int64_t threads) {
  constexpr int64_t kManyLines = 192, kNarrowestSlice = 64;
  const bool few = c.batch.count() * c.rows * c.slots < kManyLines * threads;
  return c.slices = few ? std::clamp<int64_t>(c.outputs / kNarrowestSlice, 1, threads) : 1;
}

// A core takes the same rows in each call, so it finds in its own cache what the last kernel wrote.
int64_t OwnShare() {
#ifdef __linux__
  return std::max(0, sched_getcpu());
#else
  return 0;
#endif
}

// The call whose kernel does the work.
template <class Call>
struct Served {
  using Type = Call;
};
template <class T>
struct Served<ProductCall<T>> {
  using Type = DenseCall<T>;
};

// Finished by whichever thread ends the last task, so that no thread ever waits for another.
template <class Call>
struct Job {
  Call call;
  Kernel<typename Served<Call>::Type> kernel;
  int64_t count;
  Shares shares;
  std::atomic<int64_t> done{0};
  std::atomic<bool> out_of_memory{false};
  ffi::Promise promise;

  void Help() {
    Tasks tasks(shares, OwnShare());
    if (!tasks.claimed()) return;
    try {
      kernel(call, tasks);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
      for (Range range; tasks.Next(range);) {
      }
    }
    if (done.fetch_add(tasks.claimed(), std::memory_order_acq_rel) + tasks.claimed() < count) return;
    if (out_of_memory) {
      promise.SetError(
          ffi::Error(ffi::ErrorCode::kResourceExhausted, "flaxlap: no memory for a kernel's scratch space"));
    } else {
      promise.SetAvailable();
    }
  }
};

template <class T, class Call>
ffi::Future Launch(const char* op, ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   int64_t present) {
  auto job = std::make_shared<Job<Call>>();
  ffi::Future future(job->promise);
  Reader<T> reader(op, args, results, present, Call::kFirstResultRank);
  job->call.Read(reader);
  if (ffi::Error error = reader.error(); error.failure()) {
    job->promise.SetError(error);
    return future;
  }
  const Work work = WorkOf(job->call);
  job->kernel = std::get<decltype(job->kernel)>(std::get<KernelsFor<T>>(ChosenKernels()));
  job->count = job->call.batch.count() * work.tasks;
  const double worthwhile = std::min<double>(job->count * work.cost / kCostPerThread, job->count);
  const int64_t threads = std::max<int64_t>(1, std::min<double>(worthwhile, pool.num_threads()));
  if constexpr (std::is_base_of_v<DenseCall<T>, Call>) job->count *= SliceColumns(job->call, threads);
  const int64_t grains = std::max<int64_t>(1, job->count / (threads * kRangesPerThread * work.grain));
  job->shares = Shares(job->count, threads, threads == 1 ? job->count : grains * work.grain);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->Help(); });
  job->Help();
  return future;
}

template <class T>
using LayerNormCall = NormCallOf<T, true>;
template <class T>
using RmsNormCall = NormCallOf<T, false>;

}  // namespace
}  // namespace flaxlap::cpu

#define FLAXLAP_HANDLER(op, Call)                                                                      \
  static xla::ffi::Future Handle_##op(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs args,         \
                                      xla::ffi::RemainingRets results, int64_t present) {              \
    using namespace flaxlap;                                                                           \
    using namespace flaxlap::cpu;                                                                      \
    return IsDouble(results) ? Launch<double, Call<double>>(#op, pool, args, results, present)         \
                             : Launch<float, Call<float>>(#op, pool, args, results, present);          \
  }                                                                                                    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                       \
      flaxlap_##op, Handle_##op,                                                                       \
      xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attr<int64_t>( \
          "present"))

#pragma GCC visibility push(default)

FLAXLAP_HANDLER(dense, DenseCall);
FLAXLAP_HANDLER(product, ProductCall);
FLAXLAP_HANDLER(grouped, GroupedCall);
FLAXLAP_HANDLER(inner, InnerCall);
FLAXLAP_HANDLER(row_sums, RowSumsCall);
FLAXLAP_HANDLER(elementwise, ElementwiseCall);
FLAXLAP_HANDLER(layer_norm, LayerNormCall);
FLAXLAP_HANDLER(rms_norm, RmsNormCall);
FLAXLAP_HANDLER(attention, AttentionCall);
FLAXLAP_HANDLER(slogdet, SlogdetCall);

// For tests: allows nothing above portable (0), AVX2 (1) or AVX-512 (2), and returns the one now in use.
extern "C" int flaxlap_limit_instruction_set(int highest) {
  flaxlap::cpu::highest_allowed = highest;
  return flaxlap::cpu::ChosenInstructionSet();
}

#pragma GCC visibility pop
