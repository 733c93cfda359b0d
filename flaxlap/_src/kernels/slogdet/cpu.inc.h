// The slogdet jet. One matrix is a task.

#include "flaxlap/_src/kernels/factors/square.inc.h"

template <class T, class S>
void RunAs(const SlogdetCall<T>& call, Tasks& tasks) {
  constexpr bool kComplex = Square<T, S>::kComplex;
  using Wide = std::conditional_t<kComplex, std::complex<double>, double>;
  const int64_t n = call.size, half = Padded<T>(n), size = n * half * (kComplex ? 2 : 1);
  Scratch scratch;
  const auto parts = scratch.Take<T>(size, size, kComplex ? size : 0);
  const Square<T, S> work{parts[0], n}, inverse{parts[1], n}, turned{parts[2], n};
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / call.matrices, g = task % call.matrices;
      const auto at = [&](const auto& array) { return array.at(call.batch, sample); };
      const auto write = [&](T* real, T* imaginary, int64_t place, auto value) {
        real[place] = static_cast<T>(std::real(value));
        if (kComplex) imaginary[place] = static_cast<T>(std::imag(value));
      };
      for (int64_t i = 0; i < n; ++i) {
        CopyPadded(at(call.matrix) + (g * n + i) * n, n, work.Row(i));
        if (kComplex) CopyPadded(at(call.matrix_imag) + (g * n + i) * n, n, work.Row(i) + half);
      }
      const auto [sign, logarithm] = Invert(work, inverse);
      write(at(call.out_sign), at(call.out_sign_imag), g, sign);
      at(call.out_logarithm)[g] = logarithm;

      // J A^-1 has the traces of A^-1 J, and lets the tiles read J where it lies. For J = X + iY it is
      // X A^-1 + Y (i A^-1), where both parts of a row go through one real product.
      for (int64_t i = 0; kComplex && i < n; ++i) {
        std::transform(inverse.Row(i) + half, inverse.Row(i + 1), turned.Row(i), std::negate<T>());
        std::copy_n(inverse.Row(i), half, turned.Row(i) + half);
      }
      const auto solve = [&](const T* real, const T* imaginary, int64_t place) {
        const Factors<T> first{real + place * n * n, n, inverse.data};
        if constexpr (kComplex) {
          const Factors<T> second{imaginary + place * n * n, n, turned.data};
          Multiply<T>({first, second}, work.data, n, n, work.stride, T(1), false);
        } else {
          Multiply<T>({first}, work.data, n, n, n, T(1), false);
        }
      };
      Wide total = 0;
      if (call.laplacian) {
        solve(at(call.laplacian), at(call.laplacian_imag), g);
        total = work.Trace();
      }
      const T *jacobian = at(call.jacobian), *jacobian_imag = at(call.jacobian_imag);
      const T* diagonal = at(call.diagonal);
      T *out = at(call.out_jacobian), *out_imag = at(call.out_jacobian_imag);
      for (int64_t k = 0, place = g; k < call.slots; ++k, place += call.matrices) {
        for (int64_t i = 0; k + 1 < call.slots && i < n * n; i += 64 / sizeof(T)) {  // slots lie far apart
          __builtin_prefetch(jacobian + (place + call.matrices) * n * n + i);
          if (kComplex) __builtin_prefetch(jacobian_imag + (place + call.matrices) * n * n + i);
        }
        solve(jacobian, jacobian_imag, place);
        write(out, out_imag, place, work.Trace());
        total -= Wide((diagonal ? diagonal[k] : T(1)) * work.TraceOfSquare());
      }
      write(at(call.out_laplacian), at(call.out_laplacian_imag), g, total);
    }
  }
}

template <class T>
void Run(const SlogdetCall<T>& call, Tasks& tasks) {
  call.matrix_imag ? RunAs<T, std::complex<T>>(call, tasks) : RunAs<T, T>(call, tasks);
}
