// The slogdet jet. One matrix is a task.

#include "flaxlap/_src/kernels/factors/square.inc.h"

// Sets `out` tile by tile, to what add(first row, first column, tile) sums.
template <class T, class S, class Add>
FLAXLAP_INLINE void SetByTiles(const Square<T, S> out, Add add) {
  for (int64_t column = 0; column < out.stride; column += kPanel<T>) {
    ForTiles<T>(out.n, out.stride - column, [&](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
      add(row, column, tile);
      T* const corner = out.Row(row) + column;
      const int64_t stride = out.stride;
      tile.Each([=](int m, int n, Vector<T> sum)
                    FLAXLAP_INLINE_LAMBDA { Store(corner + m * stride + n, sum); });
    });
  }
}

// Sets `out` to i times `a`. Then (X + iY) a is X a + Y out, where both parts of a row go through one real
// product.
template <class T, class S>
void Turn(const Square<T, S> a, const Square<T, S> out) {
  for (int64_t i = 0; i < a.n; ++i) {
    for (int64_t j = 0; j < a.half; j += kLanes<T>) {
      Store(out.Row(i) + j, -Load(a.Row(i) + a.half + j));
      Store(out.Row(i) + a.half + j, Load(a.Row(i) + j));
    }
  }
}

// Multiplies a matrix J by a split inverse from both sides. The result has the traces of A^-1 J.
template <class T, class S>
struct Solver {
  static constexpr bool kComplex = Square<T, S>::kComplex;
  SplitInverse<T, S> inverse;
  Square<T, S> half_solved;                       // P J upper
  Square<T, S> turned_upper, turned_half_solved;  // only for complex matrices

  // out = lower P J upper. The tiles read J where it lies, and skip most of the factors' zeros.
  void Solve(const T* real, const T* imaginary, const Square<T, S> out) const {
    const int64_t n = out.n, half = out.half, stride = out.stride;
    SetByTiles(half_solved, [&](int64_t row, int64_t column, auto& tile) FLAXLAP_INLINE_LAMBDA {
      const int64_t depth = std::min(n, (column < half ? column : column - half) + kPanel<T>);
      const auto add = [&](const T* part, const T* upper) FLAXLAP_INLINE_LAMBDA {
        const T* lines[kTileRows];
        for (size_t m = 0; m < std::size(tile.sums); ++m) lines[m] = part + inverse.order[row + m] * n;
        tile.Add(lines, upper + column, stride, 0, depth);
        if (depth < n) tile.Add(lines, upper + column, stride, n - 1, n);  // the row that was swapped
      };
      add(real, inverse.upper.data);
      if constexpr (kComplex) add(imaginary, turned_upper.data);
    });
    if constexpr (kComplex) Turn(half_solved, turned_half_solved);
    SetByTiles(out, [&](int64_t row, int64_t column, auto& tile) FLAXLAP_INLINE_LAMBDA {
      const int64_t depth = row + std::size(tile.sums);
      const auto add = [&](const T* part, const T* right) FLAXLAP_INLINE_LAMBDA {
        const T* lines[kTileRows];
        for (size_t m = 0; m < std::size(tile.sums); ++m) lines[m] = part + (row + m) * stride;
        tile.Add(lines, right + column, stride, 0, depth);
      };
      add(inverse.lower.data, half_solved.data);
      if constexpr (kComplex) add(inverse.lower.data + half, turned_half_solved.data);
    });
  }
};

template <class T, class S>
void RunAs(const SlogdetCall<T>& call, Tasks& tasks) {
  constexpr bool kComplex = Square<T, S>::kComplex;
  using Wide = std::conditional_t<kComplex, std::complex<double>, double>;
  const int64_t n = call.size, half = Padded<T>(n), size = n * half * (kComplex ? 2 : 1);
  const int64_t turned_size = kComplex ? size : 0;
  Scratch scratch;
  const auto parts = scratch.Take<T>(size, size, size, size, turned_size, turned_size, 2 * half);
  std::vector<int64_t> order(n);
  const Square<T, S> work{parts[0], n};
  const SplitInverse<T, S> inverse{{parts[1], n}, {parts[2], n}, order.data(), parts[6]};
  const Solver<T, S> solver{inverse, {parts[3], n}, {parts[4], n}, {parts[5], n}};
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
      const auto [sign, logarithm] = inverse.Set(work);
      write(at(call.out_sign), at(call.out_sign_imag), g, sign);
      at(call.out_logarithm)[g] = logarithm;

      if constexpr (kComplex) Turn(inverse.upper, solver.turned_upper);
      const auto solve = [&](const T* real, const T* imaginary, int64_t place) {
        solver.Solve(real + place * n * n, kComplex ? imaginary + place * n * n : nullptr, work);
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
