// The buffers of one call of the slogdet op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_SLOGDET_CALL_H_
#define FLAXLAP_KERNELS_SLOGDET_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct SlogdetCall {
  static constexpr int kFirstResultRank = 1;
  Batch batch;
  int64_t slots = 0, matrices = 0, size = 0;
  Batched<const T> matrix, jacobian, laplacian, diagonal;
  Batched<T> out_sign, out_logarithm, out_jacobian, out_laplacian;
  // The imaginary parts, for complex matrices.
  Batched<const T> matrix_imag, jacobian_imag, laplacian_imag;
  Batched<T> out_sign_imag, out_jacobian_imag, out_laplacian_imag;

  template <class Reader>
  void Read(Reader& in) {
    matrix = in.Required("matrix", {matrices, size, size});
    jacobian = in.Required("jacobian", {slots, matrices, size, size});
    laplacian = in.Optional("laplacian", {matrices, size, size});
    diagonal = in.Optional("diagonal", {slots});
    out_sign = in.Result("result 0", {matrices});
    out_logarithm = in.Result("result 1", {matrices});
    out_jacobian = in.Result("result 2", {slots, matrices});
    out_laplacian = in.Result("result 3", {matrices});
    matrix_imag = in.Optional("matrix_imag", {matrices, size, size});
    if (matrix_imag) {
      jacobian_imag = in.Required("jacobian_imag", {slots, matrices, size, size});
      if (laplacian) laplacian_imag = in.Required("laplacian_imag", {matrices, size, size});
      out_sign_imag = in.Result("result 4", {matrices});
      out_jacobian_imag = in.Result("result 5", {slots, matrices});
      out_laplacian_imag = in.Result("result 6", {matrices});
    }
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_SLOGDET_CALL_H_
