// The buffers of one call of the row_sums op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_ROW_SUMS_CALL_H_
#define FLAXLAP_KERNELS_ROW_SUMS_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct RowSumsCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, sources = 0, rows = 0, picks = 0, features = 0;
  Batched<const T> jacobian;
  Batched<const int32_t> table;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {slots, sources, features});
    table = in.template Required<int32_t>("table", {rows, picks});
    out = in.Result("result 0", {slots, rows, features});
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_ROW_SUMS_CALL_H_
