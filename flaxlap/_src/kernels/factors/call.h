// The buffers of one call of each op in this folder. inverses.py and restarts.py have their meaning.
#ifndef FLAXLAP_KERNELS_FACTORS_CALL_H_
#define FLAXLAP_KERNELS_FACTORS_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

// The two inverses have these buffers in common.
template <class T>
struct MatrixCall {
  static constexpr int kFirstResultRank = 3;
  Batch batch;
  int64_t matrices = 0, size = 0;
  Batched<const T> matrix;
  Batched<T> out, out_sign, out_logarithm;

  template <class Reader>
  void ReadMatrices(Reader& in) {
    matrix = in.Required("matrix", {matrices, size, size});
    out = in.Result("result 0", {matrices, size, size});
    batch = in.batch();
  }

  template <class Reader>
  void ReadDeterminants(Reader& in) {
    out_sign = in.Result("the sign", {matrices});
    out_logarithm = in.Result("the logarithm", {matrices});
  }
};

template <class T>
struct InverseCall : MatrixCall<T> {
  template <class Reader>
  void Read(Reader& in) {
    this->ReadMatrices(in);
    this->ReadDeterminants(in);
  }
};

template <class T>
struct SplitInverseCall : MatrixCall<T> {
  Batched<T> out_left;

  template <class Reader>
  void Read(Reader& in) {
    this->ReadMatrices(in);
    out_left = in.Result("result 1", {this->matrices, this->size, this->size});
    this->ReadDeterminants(in);
  }
};

template <class T>
struct ColumnSizesCall {
  static constexpr int kFirstResultRank = 1;
  Batch batch;
  int64_t rows = 0, columns = 0;
  Batched<const T> jacobian;
  Batched<T> out_sizes, out_row_sizes;

  template <class Reader>
  void Read(Reader& in) {
    jacobian = in.Required("jacobian", {rows, columns});
    out_sizes = in.Result("result 0", {columns});
    out_row_sizes = in.Result("result 1", {rows});
    batch = in.batch();
  }
};

// The rotation and the elimination have these buffers in common.
template <class T>
struct GramCall {
  static constexpr int kFirstResultRank = 2;
  Batch batch;
  int64_t size = 0;
  Batched<const T> gram;

  template <class Reader>
  void ReadGram(Reader& in) {
    gram = in.Required("gram", {size, size});
    batch = in.batch();
  }
};

template <class T>
struct RotationCall : GramCall<T> {
  Batched<const T> sizes, start;
  Batched<T> out;

  template <class Reader>
  void Read(Reader& in) {
    this->ReadGram(in);
    sizes = in.Required("sizes", {this->size});
    start = in.Required("start", {this->size, this->size});
    out = in.Result("result 0", {this->size, this->size});
  }
};

template <class T>
struct EliminationCall : GramCall<T> {
  Batched<T> out_upper, out_inverse;

  template <class Reader>
  void Read(Reader& in) {
    this->ReadGram(in);
    out_upper = in.Result("result 0", {this->size, this->size});
    out_inverse = in.Result("result 1", {this->size, this->size});
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_FACTORS_CALL_H_
