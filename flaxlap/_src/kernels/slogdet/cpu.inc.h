// The slogdet jet. One matrix is a task.

template <class T>
FLAXLAP_INLINE void SubtractMultiple(T* row, T factor, const T* other, int64_t start, int64_t stop) {
  for (int64_t j = start / kLanes<T> * kLanes<T>; j < stop; j += kLanes<T>)
    Store(row + j, Load(row + j) - factor * Load(other + j));
}

// Reduces [A | I] to [U | L^-1 P] with row pivoting, and then to [I | A^-1]. Returns sign and log |det|.
template <class T>
std::pair<T, T> Invert(T* a, T* inverse, int64_t n) {
  const int64_t stride = Padded<T>(n);
  std::fill_n(inverse, n * stride, T(0));
  for (int64_t i = 0; i < n; ++i) inverse[i * stride + i] = 1;
  T sign = 1;
  double logarithm = 0;
  bool singular = false;
  for (int64_t c = 0; c < n; ++c) {
    int64_t best = c;
    for (int64_t i = c + 1; i < n; ++i) {
      if (std::abs(a[i * stride + c]) > std::abs(a[best * stride + c])) best = i;
    }
    if (best != c) {
      std::swap_ranges(a + c * stride, a + (c + 1) * stride, a + best * stride);
      std::swap_ranges(inverse + c * stride, inverse + (c + 1) * stride, inverse + best * stride);
      sign = -sign;
    }
    const T pivot = a[c * stride + c];
    singular |= pivot == 0;
    sign *= pivot < 0 ? T(-1) : pivot > 0 ? T(1) : pivot;
    logarithm += std::log(std::abs(static_cast<double>(pivot)));
    for (int64_t i = c + 1; i < n && pivot != 0; ++i) {
      const T factor = a[i * stride + c] / pivot;
      SubtractMultiple(a + i * stride, factor, a + c * stride, c, n);
      SubtractMultiple(inverse + i * stride, factor, inverse + c * stride, 0, n);
    }
  }
  for (int64_t i = n - 1; i >= 0; --i) {
    T* row = inverse + i * stride;
    for (int64_t c = i + 1; c < n; ++c) SubtractMultiple(row, a[i * stride + c], inverse + c * stride, 0, n);
    const T pivot = a[i * stride + i];
    for (int64_t j = 0; j < n; j += kLanes<T>) Store(row + j, Load(row + j) / pivot);
  }
  if (singular) return {T(0), -std::numeric_limits<T>::infinity()};
  return {sign, static_cast<T>(logarithm)};
}

template <class T>
T Trace(const T* m, int64_t n, int64_t stride) {
  T total = 0;
  for (int64_t i = 0; i < n; ++i) total += m[i * stride + i];
  return total;
}

template <class T>
T TraceOfSquare(const T* m, int64_t n, int64_t stride) {
  T total = 0;
  for (int64_t i = 0; i < n; ++i) {
    const T *row = m + i * stride, *column = m + i;
    T even = 0, odd = 0;
    int64_t j = 0;
    for (; j + 1 < i; j += 2) {
      even += row[j] * column[j * stride];
      odd += row[j + 1] * column[(j + 1) * stride];
    }
    if (j < i) even += row[j] * column[j * stride];
    total += 2 * (even + odd) + row[i] * row[i];
  }
  return total;
}

template <class T>
void Run(const SlogdetCall<T>& call, Tasks& tasks) {
  const int64_t n = call.size, stride = Padded<T>(n), matrices = call.matrices;
  Scratch scratch;
  auto [work, inverse] = scratch.Take<T>(n * stride, n * stride);
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task) {
      const int64_t sample = task / matrices, g = task % matrices;
      const T* matrix = call.matrix.at(call.batch, sample) + g * n * n;
      for (int64_t i = 0; i < n; ++i) CopyPadded(matrix + i * n, n, work + i * stride);
      std::tie(call.out_sign.at(call.batch, sample)[g], call.out_logarithm.at(call.batch, sample)[g]) =
          Invert(work, inverse, n);

      // J A^-1 has the traces of A^-1 J, and lets the tiles read J where it lies.
      double total = 0;
      if (call.laplacian) {
        Multiply<T>({{call.laplacian.at(call.batch, sample) + g * n * n, n, inverse}}, work, n, n, n, T(1),
                    false);
        total = Trace(work, n, stride);
      }
      const T *jacobian = call.jacobian.at(call.batch, sample),
              *diagonal = call.diagonal.at(call.batch, sample);
      T* out = call.out_jacobian.at(call.batch, sample);
      for (int64_t k = 0; k < call.slots; ++k) {
        Multiply<T>({{jacobian + (k * matrices + g) * n * n, n, inverse}}, work, n, n, n, T(1), false);
        out[k * matrices + g] = Trace(work, n, stride);
        total -= (diagonal ? diagonal[k] : T(1)) * TraceOfSquare(work, n, stride);
      }
      call.out_laplacian.at(call.batch, sample)[g] = static_cast<T>(total);
    }
  }
}
