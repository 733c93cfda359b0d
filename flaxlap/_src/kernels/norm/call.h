// The buffers of one call of the norm op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_NORM_CALL_H_
#define FLAXLAP_KERNELS_NORM_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct NormCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, rows = 0, features = 0;
  Batched<const T> jacobian, unit, inverse, laplacian, scale, diagonal, gram;
  Batched<T> out_jacobian, out_laplacian;

  template <class Reader>
  void Read(Reader& in) {
    int64_t one = 1;
    jacobian = in.Required("jacobian", {slots, rows, features});
    unit = in.Required("unit", {rows, features});
    inverse = in.Required("inverse", {rows, one});
    laplacian = in.Optional("laplacian", {rows, features});
    scale = in.Optional("scale", {in.OrOne(rows), features});
    diagonal = in.Optional("diagonal", {in.OrOne(rows), slots});
    gram = in.Optional("gram", {in.OrOne(rows), slots, slots});
    out_jacobian = in.Result("result 0", {slots, rows, features});
    out_laplacian = in.Result("result 1", {rows, features});
    in.Expect(!gram, "gram", "is not supported");
    batch = in.batch();
  }
};

template <class T, bool kCentred>
struct NormCallOf : NormCall<T> {};
template <class T>
using LayerNormCall = NormCallOf<T, true>;
template <class T>
using RmsNormCall = NormCallOf<T, false>;

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_NORM_CALL_H_
