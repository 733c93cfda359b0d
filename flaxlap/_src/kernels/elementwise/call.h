// The buffers of one call of the elementwise op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_ELEMENTWISE_CALL_H_
#define FLAXLAP_KERNELS_ELEMENTWISE_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct ElementwiseCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, rows = 0, features = 0;
  Batched<const T> jacobian, first, second, laplacian, diagonal, gram, offset, prescale;
  Batched<const bool> keep;
  Batched<T> out_jacobian, out_laplacian;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {slots, rows, features});
    first = in.Required("first", {rows, features});
    second = in.Optional("second", {rows, features});
    laplacian = in.Optional("laplacian", {rows, features});
    keep = in.template Optional<bool>("keep", {rows, features});
    diagonal = in.Optional("diagonal", {in.OrOne(rows), slots});
    gram = in.Optional("gram", {in.OrOne(rows), slots, slots});
    offset = in.Optional("offset", {slots, in.OrOne(rows), features});
    prescale = in.Optional("prescale", {rows, features});
    out_jacobian = in.Result("result 0", {slots, rows, features});
    out_laplacian = in.Result("result 1", {rows, features});
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_ELEMENTWISE_CALL_H_
