// The buffers of one call of the inner op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_INNER_CALL_H_
#define FLAXLAP_KERNELS_INNER_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct InnerCall {
  static constexpr int kFirstResultRank = 2;
  Batch batch;
  int64_t slots = 0, rows = 0, features = 0;
  Batched<const T> left, right;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    left = in.Required("left", {slots, rows, features});
    right = in.Required("right", {slots, rows, in.OrOne(features)});
    out = in.Result("result 0", {rows, features});
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_INNER_CALL_H_
