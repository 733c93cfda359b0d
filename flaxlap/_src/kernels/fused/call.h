// The buffers of one call of the fused op, and the layout of its program, which assembly.py writes.
#ifndef FLAXLAP_KERNELS_FUSED_CALL_H_
#define FLAXLAP_KERNELS_FUSED_CALL_H_

#include <algorithm>
#include <memory>
#include <vector>

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

// The arrays that a program addresses. The call's operands follow these, and then its results.
enum Array : int32_t { kScratch, kTotals, kFirstOperand };

enum Opcode : int32_t { kChunks, kSum, kFunction, kMove, kReduce, kPack, kProduct, kOuter };

enum Function : int32_t {
  kDiv,
  kMax,
  kMin,
  kPow,
  kAtan2,
  kEq,
  kNe,
  kLt,
  kLe,
  kSelect,
  kClearBits,
  kAbs,
  kSign,
  kIsFinite,
  kSqrt,
  kRsqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kTanh,
  kLogistic,
  kSin,
  kCos,
  kErf,
  kErfc,
};

// A program starts with this header. An Extent for each operand and result follows it, then the Deliveries,
// and then the instructions.
struct ProgramHeader {
  // Each entry of the batch holds so many samples, which lie interleaved in its arrays.
  int32_t parts;
  // So many samples go through a matrix product together, and so many through elementwise code.
  int32_t tile, chunk;
  // Each thread needs so many elements for its rows, and so many for its sums over the samples.
  int32_t scratch, totals;
  // One sample takes about as long as so many multiply-adds.
  int32_t cost;
  int32_t operands, results, deliveries;
  // These count the words of the instructions that a thread runs once, and of those for each tile.
  int32_t setup, body;
};

// Says where the samples lie in an operand or a result.
struct Extent {
  int32_t size;  // The number of elements in one entry of the batch, or in all of an array without a batch.
  int32_t batched;
  int32_t part_step;  // The distance from one sample of an entry to the next.

  // Tells whether all samples share the operand, or are summed into the result.
  bool is_common() const { return !batched && !part_step; }
};

// Adds a block of the totals to a result that is summed over the samples.
struct Delivery {
  int32_t offset, pitch, rows, columns;
  int32_t result, start, row_step, column_step;
};

template <class T>
struct FusedCall {
  static constexpr int kFirstResultRank = kAnyRank;
  int64_t samples = 0;
  const ProgramHeader* header = nullptr;
  const Extent* extents = nullptr;
  const Delivery* deliveries = nullptr;
  const int32_t* code = nullptr;
  const T* constants = nullptr;
  std::vector<T*> arrays;  // The operands come first, and then the results.

  // Each group of samples has totals of its own, which are added in order: the results do not depend on
  // which thread took a group.
  int64_t groups = 1;
  std::unique_ptr<T[]> group_totals;

  T* TotalsOf(int64_t group) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(group_totals.get());
    return reinterpret_cast<T*>((address + 63) / 64 * 64) + group * header->totals;
  }

  void MakeTotals() { group_totals.reset(new T[groups * header->totals + 64 / sizeof(T)]); }

  template <class Reader>
  void Read(Reader& in) {
    constexpr int64_t kHeader = sizeof(ProgramHeader) / 4;
    const auto [words, length] = in.template NextOperand<int32_t>();
    constants = in.template NextOperand<T>().first;
    if (!in.Expect(length >= kHeader, "program", "has no header")) return;
    header = reinterpret_cast<const ProgramHeader*>(words);
    const int64_t count = header->operands + header->results;
    const int64_t start = kHeader + (count * sizeof(Extent) + header->deliveries * sizeof(Delivery)) / 4;
    if (!in.Expect(length == start + header->setup + header->body, "program", "has the wrong length")) return;
    extents = reinterpret_cast<const Extent*>(header + 1);
    deliveries = reinterpret_cast<const Delivery*>(extents + count);
    code = words + start;
    int64_t entries = 0;
    for (int64_t i = 0; i < count; ++i) {
      const auto [data, size] = i < header->operands ? in.template NextOperand<T>() : in.NextResult();
      if (extents[i].batched && !entries) entries = size / extents[i].size;
      in.Expect(size == extents[i].size * (extents[i].batched ? entries : 1), "an array",
                "has the wrong size");
      arrays.push_back(data);
    }
    samples = std::max<int64_t>(entries, 1) * header->parts;
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_FUSED_CALL_H_
