// The slogdet jet. One matrix is a task.
//
// The lanes of a vector run over the slots of the Jacobian, and the Laplacian is one more slot. So the
// products skip the zeros of the triangular factors, a small matrix leaves no lane idle, and the trace of a
// square needs no transposition.

#include "flaxlap/_src/kernels/factors/square.inc.h"

// One matrix in each lane. An entry is a vector of real parts, and then one of any imaginary parts.
template <class T, class S>
struct Bundle {
  static constexpr bool kComplex = Square<T, S>::kComplex;
  static constexpr int64_t kEntry = (kComplex ? 2 : 1) * kLanes<T>;
  T* data;
  int64_t n, stride = Stride(n);

  // An odd number of panels keeps the rows from competing for a few sets of the cache.
  static int64_t Stride(int64_t n) { return ((n * kEntry + kPanel<T> - 1) / kPanel<T> | 1) * kPanel<T>; }

  FLAXLAP_INLINE T* At(int64_t i, int64_t j) const { return data + i * stride + j * kEntry; }
};

template <class T, class S>
Numbers<T> Trace(const Bundle<T, S> m) {
  Numbers<T> total;
  for (int64_t i = 0; i < m.n; ++i) {
    total.real += Load(m.At(i, i));
    if constexpr (Bundle<T, S>::kComplex) total.imaginary += Load(m.At(i, i) + kLanes<T>);
  }
  return total;
}

template <class T, class S>
Numbers<T> TraceOfSquare(const Bundle<T, S> m) {
  const auto add_pair = [&](Numbers<T>& sum, int64_t i, int64_t j) FLAXLAP_INLINE_LAMBDA {
    const T *a = m.At(i, j), *b = m.At(j, i);
    sum.real += Load(a) * Load(b);
    if constexpr (Bundle<T, S>::kComplex) {
      sum.real -= Load(a + kLanes<T>) * Load(b + kLanes<T>);
      sum.imaginary += Load(a) * Load(b + kLanes<T>) + Load(a + kLanes<T>) * Load(b);
    }
  };
  Numbers<T> total;
  for (int64_t i = 0; i < m.n; ++i) {
    const auto add = [&](Numbers<T>& sum, int64_t j) FLAXLAP_INLINE_LAMBDA { add_pair(sum, i, j); };
    Numbers<T> row;
    add_pair(row, i, i);
    row.Add(SumOver<T>({0, i}, add), 2);
    total.Add(row, 1);
  }
  return total;
}

// Sets `out` to the transpose of factor times `in`, for a lower triangular factor. Before each panel of
// columns it calls between(), so that the caller can spread its prefetching.
template <class T, class S, class Between>
void MultiplyAndTranspose(const Square<T, S> factor, const Bundle<T, S> in, const Bundle<T, S> out,
                          Between between) {
  constexpr int64_t kEntry = Bundle<T, S>::kEntry;
  const int64_t columns = in.n * kEntry;
  for (int64_t column = 0; column < columns; column += kPanel<T>) {
    between();
    ForTiles<T>(in.n, columns - column, [=](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
      const auto add = [&](const T* part) FLAXLAP_INLINE_LAMBDA {
        const T* lines[kTileRows];
        for (size_t m = 0; m < std::size(tile.sums); ++m) lines[m] = part + (row + m) * factor.stride;
        tile.Add(lines, in.data + column, in.stride, 0, row + std::size(tile.sums));
      };
      if constexpr (Bundle<T, S>::kComplex) {
        add(factor.data + factor.half);
        // This multiplies the sums by i.
        constexpr int kVectors = sizeof tile.sums[0] / kVectorBytes;
        FLAXLAP_UNROLL for (auto& sums : tile.sums) {
          FLAXLAP_UNROLL for (int n = 1; n < kVectors; n += 2) {
            const Vector<T> real = sums[n - 1];
            sums[n - 1] = -sums[n];
            sums[n] = real;
          }
        }
      }
      add(factor.data);
      T* const corner = out.At(column / kEntry, row);
      const int64_t stride = out.stride;
      tile.Each([=](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
        Store(corner + n / kEntry * stride + m * kEntry + n % kEntry, sum);
      });
    });
  }
}

template <class T, class S>
class SlogdetWorker {
 public:
  explicit SlogdetWorker(const SlogdetCall<T>& call)
      : call_(call),
        n_(call.size),
        memory_(TakeMemory()),
        work_{memory_[0], n_},
        inverse_({memory_[1], n_}, {memory_[2], n_}),
        bundle_{memory_[3], n_},
        half_solved_{memory_[4], n_},
        places_(n_ * n_) {}

  void Run(int64_t task) {
    sample_ = task / call_.matrices;
    matrix_ = task % call_.matrices;
    Invert();
    const int64_t slots = call_.slots, count = slots + (call_.laplacian ? 1 : 0);
    const T* diagonal = At(call_.diagonal);
    std::complex<double> laplacian = 0;
    for (int64_t first = 0; first < count; first += kLanes<T>) {
      Solve(first, count);
      const Numbers<T> traces = Trace(bundle_), squares = TraceOfSquare(bundle_);
      for (int64_t lane = 0, k = first; lane < kLanes<T> && k < count; ++lane, ++k) {
        const std::complex<double> trace(traces.real[lane], traces.imaginary[lane]);
        if (k == slots) {
          laplacian += trace;
          continue;
        }
        Write(call_.out_jacobian, call_.out_jacobian_imag, k * call_.matrices + matrix_, trace);
        const double weight = diagonal ? diagonal[k] : 1;
        laplacian -= weight * std::complex<double>(squares.real[lane], squares.imaginary[lane]);
      }
    }
    Write(call_.out_laplacian, call_.out_laplacian_imag, matrix_, laplacian);
  }

 private:
  static constexpr bool kComplex = Square<T, S>::kComplex;
  static constexpr int kParts = kComplex ? 2 : 1;

  std::array<T*, 5> TakeMemory() {
    const int64_t square = n_ * Padded<T>(n_) * kParts, bundle = n_ * Bundle<T, S>::Stride(n_);
    return scratch_.Take<T>(square, square, square, bundle, bundle);
  }

  template <class U>
  U* At(const Batched<U>& array) const {
    return array.at(call_.batch, sample_);
  }

  void Write(const Batched<T>& real, const Batched<T>& imaginary, int64_t place, std::complex<double> value) {
    At(real)[place] = static_cast<T>(value.real());
    if (kComplex) At(imaginary)[place] = static_cast<T>(value.imag());
  }

  // Returns the real or the imaginary part of the matrix in slot k.
  const T* Slot(int64_t k, int part) const {
    if (k == call_.slots) return At(part ? call_.laplacian_imag : call_.laplacian) + matrix_ * n_ * n_;
    return At(part ? call_.jacobian_imag : call_.jacobian) + (k * call_.matrices + matrix_) * n_ * n_;
  }

  // Sets `inverse_`, leaves the transpose of its upper factor in `work_`, and sets `places_`.
  void Invert() {
    for (int64_t i = 0; i < n_; ++i) {
      const int64_t start = (matrix_ * n_ + i) * n_;
      CopyPadded(At(call_.matrix) + start, n_, work_.Row(i));
      if (kComplex) CopyPadded(At(call_.matrix_imag) + start, n_, work_.Row(i) + work_.half);
    }
    inverse_.Set(work_);
    Write(call_.out_sign, call_.out_sign_imag, matrix_, inverse_.sign);
    At(call_.out_logarithm)[matrix_] = inverse_.logarithm;

    work_.SetToZero();
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = i; j < n_; ++j) work_.Set(j, i, inverse_.upper(i, j));
      T** const places = &places_[inverse_.order[i] * n_];
      for (int64_t j = 0; j < n_; ++j) places[j] = bundle_.At(j, i);
      std::swap(places[inverse_.weakest], places[n_ - 1]);
    }
  }

  // Sets `bundle_` to the transposes of P J Q, for the slots from `first` on. The last one fills idle lanes.
  void Pack(int64_t first, int64_t count) {
    T* const* const places = places_.data();
    for (int part = 0; part < kParts; ++part) {
      const T* slots[kLanes<T>];
      for (int lane = 0; lane < kLanes<T>; ++lane)
        slots[lane] = Slot(std::min(first + lane, count - 1), part);
      ForVectors<T>(n_ * n_, [&](int64_t start, auto lanes) FLAXLAP_INLINE_LAMBDA {
        Vector<T> entries[kLanes<T>];
        _Pragma("GCC unroll 16") for (int i = 0; i < kLanes<T>; ++i) entries[i] =
            Load(slots[i] + start, lanes);
        Transpose<T>(entries);
        _Pragma("GCC unroll 16") for (int i = 0; i < kLanes<T>; ++i) {
          if constexpr (std::is_same_v<decltype(lanes), Part>) {
            if (i >= lanes.lanes) break;
          }
          Store(places[start + i] + part * kLanes<T>, entries[i]);
        }
      });
    }
  }

  // Sets `bundle_` to the transposes of lower P J Q upper, which have the traces of A^-1 J.
  void Solve(int64_t first, int64_t count) {
    Pack(first, count);
    // The next slots lie far from these, and are fetched a little at a time while the products run.
    const T* next[kParts * kLanes<T>];
    int streams = 0;
    for (int64_t k = first + kLanes<T>; k < std::min(first + 2 * kLanes<T>, count); ++k) {
      for (int part = 0; part < kParts; ++part) next[streams++] = Slot(k, part);
    }
    const int64_t size = n_ * n_, share = n_ * kPanel<T> / (2 * Bundle<T, S>::kEntry) + 1;
    int64_t fetched = 0, wanted = 0;
    const auto prefetch = [&] {
      wanted = std::min(wanted + share, size);
      for (; fetched < wanted; fetched += 64 / sizeof(T)) {
        for (int i = 0; i < streams; ++i) __builtin_prefetch(next[i] + fetched, 0, 2);
      }
    };
    MultiplyAndTranspose(work_, bundle_, half_solved_, prefetch);
    MultiplyAndTranspose(inverse_.lower, half_solved_, bundle_, prefetch);
  }

  const SlogdetCall<T>& call_;
  const int64_t n_;
  Scratch scratch_;
  const std::array<T*, 5> memory_;
  const Square<T, S> work_;
  SplitInverse<T, S> inverse_;
  const Bundle<T, S> bundle_, half_solved_;
  std::vector<T*> places_;  // This says where in `bundle_` each entry of a slot's matrix goes.
  int64_t sample_ = 0, matrix_ = 0;
};

template <class T, class S>
void RunAs(const SlogdetCall<T>& call, Tasks& tasks) {
  SlogdetWorker<T, S> worker(call);
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) worker.Run(task);
  }
}

template <class T>
void Run(const SlogdetCall<T>& call, Tasks& tasks) {
  call.matrix_imag ? RunAs<T, std::complex<T>>(call, tasks) : RunAs<T, T>(call, tasks);
}
