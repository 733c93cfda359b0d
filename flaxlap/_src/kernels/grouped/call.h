// The buffers of one call of the grouped op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_GROUPED_CALL_H_
#define FLAXLAP_KERNELS_GROUPED_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct GroupedCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, groups = 0, inputs = 0, outputs = 0;
  Batched<const T> jacobian, kernel;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {slots, groups, inputs});
    kernel = in.Required("kernel", {groups, inputs, outputs});
    out = in.Result("result 0", {slots, groups, outputs});
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_GROUPED_CALL_H_
