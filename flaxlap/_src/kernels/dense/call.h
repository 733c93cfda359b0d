// The buffers of one call of the dense op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_DENSE_CALL_H_
#define FLAXLAP_KERNELS_DENSE_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct DenseCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t slots = 0, rows = 0, inputs = 0, side_inputs = 0, outputs = 0;
  int64_t slices = 1;  // The threads split the columns into so many slices.
  Batched<const T> jacobian, kernel, laplacian, side_jacobian, side_kernel, jacobian_offset, laplacian_offset;
  Batched<const T> first, second, diagonal, gram, residual, residual_scale, prescale;
  Batched<const bool> keep;
  Batched<T> out_jacobian, out_laplacian;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {slots, rows, inputs});
    kernel = in.Required("kernel", {inputs, outputs});
    laplacian = in.Optional("laplacian", {rows, inputs});
    side_jacobian = in.Optional("side_jacobian", {slots, rows, side_inputs});
    side_kernel = in.Optional("side_kernel", {side_inputs, outputs});
    jacobian_offset = in.Optional("jacobian_offset", {slots, in.OrOne(rows), outputs});
    laplacian_offset = in.Optional("laplacian_offset", {rows, outputs});
    first = in.Optional("first", {rows, outputs});
    second = in.Optional("second", {rows, outputs});
    keep = in.template Optional<bool>("keep", {rows, outputs});
    diagonal = in.Optional("diagonal", {in.OrOne(rows), slots});
    gram = in.Optional("gram", {in.OrOne(rows), slots, slots});
    residual = in.Optional("residual", {slots, rows, outputs});
    residual_scale = in.Optional("residual_scale", {});
    prescale = in.Optional("prescale", {rows, outputs});
    out_jacobian = in.Result("result 0", {slots, rows, outputs});
    out_laplacian = in.Result("result 1", {rows, outputs});
    in.Expect(!side_jacobian == !side_kernel, "side_jacobian", "and side_kernel come together");
    batch = in.batch();
  }
};

// A bare product: one slot, and no Laplacian.
template <class T>
struct ProductCall : DenseCall<T> {
  static constexpr int kFirstResultRank = 2;

  template <class Reader>
  void Read(Reader& in) {
    this->slots = 1;
    this->jacobian = in.Required("rows", {this->rows, this->inputs});
    this->kernel = in.Required("kernel", {this->inputs, this->outputs});
    this->out_jacobian = in.Result("result 0", {this->rows, this->outputs});
    this->batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_DENSE_CALL_H_
