#include "flaxlap/_src/kernels/fused/call.h"

#define FLAXLAP_KERNEL "flaxlap/_src/kernels/fused/cpu.inc.h"
#include "flaxlap/_src/kernels/runtime/cpu/instruction_sets.h"

namespace flaxlap::cpu {

// A task is a group of samples.
template <class T>
Work Divide(FusedCall<T>& c, int64_t available) {
  const ProgramHeader& program = *c.header;
  const double cost = 1.0 * c.samples * program.cost;
  const int64_t threads = Work{c.samples, 1.0 * program.cost}.Threads(available);
  const int64_t tiles = (c.samples + program.tile - 1) / program.tile;
  c.groups = (tiles + threads - 1) / threads * threads;
  if (program.totals) {
    // More groups than threads even out a slow thread, but one thread adds up the totals of them all.
    constexpr double kGroupsPerThread = 8, kCostOfAdding = 32, kShareOfAdding = 0.03;
    const double adding = kCostOfAdding * program.totals;
    const int64_t rounds =
        std::clamp(kShareOfAdding * cost / (adding * threads * threads), 1.0, kGroupsPerThread);
    const int64_t fastest = std::max(1.0, 2 * std::sqrt(cost / adding));
    c.groups = std::min({c.groups, rounds * threads, fastest});
  }
  c.groups = std::min(c.groups, c.samples);
  c.MakeTotals();
  return {c.groups, cost / c.groups};
}

template <class T>
void Finish(const FusedCall<T>& c) {
  const ProgramHeader& program = *c.header;
  T* const totals = c.TotalsOf(0);
  for (int64_t group = 1; group < c.groups; ++group) {
    const T* more = c.TotalsOf(group);
    for (int64_t i = 0; i < program.totals; ++i) totals[i] += more[i];
  }
  for (int64_t i = program.operands; i < program.operands + program.results; ++i) {
    if (c.extents[i].is_common()) std::fill_n(c.arrays[i], c.extents[i].size, T(0));
  }
  for (const Delivery* d = c.deliveries; d < c.deliveries + program.deliveries; ++d) {
    for (int64_t row = 0; row < d->rows; ++row) {
      T* to = c.arrays[d->result - kFirstOperand] + d->start + row * d->row_step;
      const T* from = totals + d->offset + row * d->pitch;
      for (int64_t column = 0; column < d->columns; ++column) to[column * d->column_step] += from[column];
    }
  }
}

}  // namespace flaxlap::cpu

FLAXLAP_CPU_HANDLER(fused, flaxlap::FusedCall);
