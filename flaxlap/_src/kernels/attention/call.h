// The buffers of one call of the attention op. __init__.py has their meaning.
#ifndef FLAXLAP_KERNELS_ATTENTION_CALL_H_
#define FLAXLAP_KERNELS_ATTENTION_CALL_H_

#include "flaxlap/_src/kernels/runtime/batched.h"

namespace flaxlap {

template <class T>
struct AttentionCall {
  static constexpr int kFirstResultRank = 4;
  Batch batch;
  int64_t slots = 0, heads = 0, queries = 0, keys = 0, depth = 0, value_depth = 0;
  Batched<const T> probabilities, query, key, value, query_jacobian, key_jacobian, value_jacobian;
  Batched<const T> query_laplacian, key_laplacian, value_laplacian, bias_jacobian, bias_laplacian, diagonal;
  Batched<const bool> mask;
  Batched<T> out_jacobian, out_laplacian;

  template <class Reader>
  void Read(Reader& in) {
    probabilities = in.Required("probabilities", {heads, queries, keys});
    query = in.Required("query", {queries, heads, depth});
    key = in.Required("key", {keys, heads, depth});
    value = in.Required("value", {keys, heads, value_depth});
    query_jacobian = in.Required("query_jacobian", {slots, queries, heads, depth});
    key_jacobian = in.Required("key_jacobian", {slots, keys, heads, depth});
    value_jacobian = in.Required("value_jacobian", {slots, keys, heads, value_depth});
    query_laplacian = in.Required("query_laplacian", {queries, heads, depth});
    key_laplacian = in.Required("key_laplacian", {keys, heads, depth});
    value_laplacian = in.Required("value_laplacian", {keys, heads, value_depth});
    bias_jacobian = in.Optional("bias_jacobian", {slots, in.OrOne(heads), queries, keys});
    bias_laplacian = in.Optional("bias_laplacian", {in.OrOne(heads), queries, keys});
    mask = in.template Optional<bool>("mask", {in.OrOne(heads), queries, keys});
    diagonal = in.Optional("diagonal", {slots});
    out_jacobian = in.Result("result 0", {slots, queries, heads, value_depth});
    out_laplacian = in.Result("result 1", {queries, heads, value_depth});
    batch = in.batch();
  }
};

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_ATTENTION_CALL_H_
