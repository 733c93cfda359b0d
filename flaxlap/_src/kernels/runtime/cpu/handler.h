// An op's XLA handler: it checks the buffers, picks an instruction set, and shares the work with XLA's
// threads.
#ifndef FLAXLAP_KERNELS_CPU_HANDLER_H_
#define FLAXLAP_KERNELS_CPU_HANDLER_H_

#include <memory>
#include <new>

#include "flaxlap/_src/kernels/runtime/cpu/workers.h"
#include "flaxlap/_src/kernels/runtime/operands.h"

namespace flaxlap::cpu {

// A call's tasks, and the cost of one in multiply-adds. A pass over memory counts 16 per element.
struct Work {
  int64_t tasks;
  double cost;
  int64_t grain = 1;  // A thread takes a multiple of this many tasks at once.

  int64_t Threads(int64_t available) const {
    constexpr double kCostPerThread = 1 << 20;  // Below this, waking a thread takes longer than the work.
    return std::clamp<double>(tasks * cost / kCostPerThread, 1, std::min(tasks, available));
  }
};

// This runs once after all tasks. An op may overload it, to combine what they have computed.
template <class Call>
void Finish(const Call&) {}

// One call of a kernel. Whichever thread ends the last task finishes it, so no thread waits for another.
template <class Call>
struct Job {
  Call call;
  void (*kernel)(const Call&, Tasks&);
  void (*finish)(const Call&);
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
      finish(call);
      promise.SetAvailable();
    }
  }
};

template <class T, class Call>
ffi::Future Launch(const char* op, std::array<void (*)(const Call&, Tasks&), 3> kernels,
                   Work (*divide)(Call&, int64_t threads), void (*finish)(const Call&), ffi::ThreadPool pool,
                   ffi::RemainingArgs args, ffi::RemainingRets results, std::string_view names) {
  constexpr int64_t kRangesPerThread = 8;
  auto job = std::make_shared<Job<Call>>();
  ffi::Future future(job->promise);
  Reader<T> reader(op, args, results, names, Call::kFirstResultRank);
  job->call.Read(reader);
  if (ffi::Error error = reader.error(); error.failure()) {
    job->promise.SetError(error);
    return future;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const ffi::AnyBuffer result = *results.get<ffi::AnyBuffer>(i).value();
    PreferHugePages(result.untyped_data(), result.size_bytes());
  }
  const int64_t available = std::max<int64_t>(1, pool.num_threads());
  const Work work = divide(job->call, available);
  const int64_t threads = work.Threads(available);
  const int64_t grains = std::max<int64_t>(1, work.tasks / (threads * kRangesPerThread * work.grain));
  job->kernel = kernels[ChosenInstructionSet()];
  job->finish = finish;
  job->count = work.tasks;
  job->shares = Shares(work.tasks, threads, threads == 1 ? work.tasks : grains * work.grain);
  for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->Help(); });
  job->Help();
  return future;
}

}  // namespace flaxlap::cpu

// Exports flaxlap_<op>, which reads a Call<float> or Call<double>. Divide(call, threads) gives its Work, and
// each thread then calls Run(call, tasks).
#define FLAXLAP_CPU_HANDLER(op, Call)                                                                   \
  template <class T>                                                                                    \
  static xla::ffi::Future Launch_##op(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs args,          \
                                      xla::ffi::RemainingRets results, std::string_view names) {        \
    using namespace flaxlap::cpu;                                                                       \
    return Launch<T, Call<T>>(                                                                          \
        #op,                                                                                            \
        {[](const Call<T>& call, Tasks& tasks) { portable::Run(call, tasks); },                         \
         [](const Call<T>& call, Tasks& tasks) { avx2::Run(call, tasks); },                             \
         [](const Call<T>& call, Tasks& tasks) { avx512::Run(call, tasks); }},                          \
        [](Call<T>& call, int64_t threads) { return Divide(call, threads); },                           \
        [](const Call<T>& call) { Finish(call); }, pool, args, results, names);                         \
  }                                                                                                     \
  static xla::ffi::Future Handle_##op(xla::ffi::ThreadPool pool, xla::ffi::RemainingArgs args,          \
                                      xla::ffi::RemainingRets results, std::string_view names) {        \
    return (flaxlap::IsDouble(results) ? Launch_##op<double> : Launch_##op<float>)(pool, args, results, \
                                                                                   names);              \
  }                                                                                                     \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* flaxlap_##op(XLA_FFI_CallFrame*);    \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(flaxlap_##op, Handle_##op,                                              \
                                xla::ffi::Ffi::Bind()                                                   \
                                    .Ctx<xla::ffi::ThreadPool>()                                        \
                                    .RemainingArgs()                                                    \
                                    .RemainingRets()                                                    \
                                    .Attr<std::string_view>("operands"))

#endif  // FLAXLAP_KERNELS_CPU_HANDLER_H_
