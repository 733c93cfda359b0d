// The buffers of one call of each op in this folder. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_FACTORS_CALL_H_
#define FLAXLAP_KERNELS_FACTORS_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct MatrixCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t matrices = 0, size = 0;
  Batched<const T> matrix;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    matrix = in.Required("matrix", {matrices, size, size});
    out = in.Result("result 0", {matrices, size, size});
    batch = in.batch();
  }
};

template <class T>
struct OrthonormalCall : MatrixCall<T> {};

template <class T>
struct InverseCall : MatrixCall<T> {
  Batched<T> out_sign, out_logarithm;

  template <class Reader>
  void Read(Reader& in) {
    MatrixCall<T>::Read(in);
    out_sign = in.Result("result 1", {this->matrices});
    out_logarithm = in.Result("result 2", {this->matrices});
  }
};

template <class T>
struct SplitInverseCall : MatrixCall<T> {
  Batched<T> out_left, out_sign, out_logarithm;

  template <class Reader>
  void Read(Reader& in) {
    MatrixCall<T>::Read(in);
    out_left = in.Result("result 1", {this->matrices, this->size, this->size});
    out_sign = in.Result("result 2", {this->matrices});
    out_logarithm = in.Result("result 3", {this->matrices});
  }
};

template <class T>
struct CholeskyCall : MatrixCall<T> {
  Batched<T> out_inverse;

  template <class Reader>
  void Read(Reader& in) {
    MatrixCall<T>::Read(in);
    out_inverse = in.Result("result 1", {this->matrices, this->size, this->size});
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_FACTORS_CALL_H_
