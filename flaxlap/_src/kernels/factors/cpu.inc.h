// Inverses of small matrices. One matrix is a task.

#include "flaxlap/_src/kernels/factors/square.inc.h"

// This file needs the one above, and the blank line keeps them in their order.
#include "flaxlap/_src/kernels/factors/restarts.inc.h"

// Calls invert(a, inverse, at) with each matrix in `a`. Then it writes the upper factor as the first result,
// and the determinant. at(result, items) is the matrix's place in a result that has so many items for each.
template <class T, class Invert>
void ForInverses(const MatrixCall<T>& call, Tasks& tasks, Invert invert) {
  const int64_t n = call.size, size = n * Padded<T>(n);
  Scratch scratch;
  const auto memory = scratch.Take<T>(size, size, size);
  const Square<T, T> a{memory[0], n};
  SplitInverse<T, T> inverse({memory[1], n}, {memory[2], n});
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const auto at = [&](const auto& array, int64_t items) {
        return array.at(call.batch, task / call.matrices) + task % call.matrices * items;
      };
      a.Read(at(call.matrix, n * n));
      invert(a, inverse, at);
      inverse.upper.Write(at(call.out, n * n));
      *at(call.out_sign, 1) = inverse.sign;
      *at(call.out_logarithm, 1) = inverse.logarithm;
    }
  }
}

template <class T>
void Run(const InverseCall<T>& call, Tasks& tasks) {
  ForInverses(call, tasks, [](Square<T, T> a, SplitInverse<T, T>& inverse, auto) { inverse.SetWhole(a); });
}

template <class T>
void Run(const SplitInverseCall<T>& call, Tasks& tasks) {
  ForInverses(call, tasks, [&](Square<T, T> a, SplitInverse<T, T>& inverse, auto at) {
    inverse.Set(a);
    // The results take in the two permutations.
    inverse.upper.Swap(inverse.weakest, a.n - 1);
    T* const left = at(call.out_left, a.n * a.n);
    for (int64_t i = 0; i < a.n; ++i) {
      for (int64_t j = 0; j < a.n; ++j) left[i * a.n + inverse.order[j]] = inverse.lower(i, j);
    }
  });
}
