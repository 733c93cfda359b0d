// Matrix products on register tiles. The including instruction set defines kTileVectors.

inline constexpr int kTileRows = 6;

template <class T>
inline constexpr int kPanel = kTileVectors * kLanes<T>;  // A full tile has so many columns.

// Starts to fetch one panel of a line. The address is only a hint, and may lie past the array.
template <class T>
FLAXLAP_INLINE void PrefetchPanel(const T* line, int64_t offset) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(line) + offset * sizeof(T);
  for (size_t byte = 0; byte < kPanel<T> * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
}

template <class T, int kRows, int kVectors>
struct Tile {
  Vector<T> sums[kRows][kVectors] = {};

  // Adds the product of the columns from `start` to `stop` of `a` with those rows of `b`. The rows of `a`
  // may lie anywhere.
  FLAXLAP_INLINE void Add(const T* const* a, const T* b, int64_t b_stride, int64_t start, int64_t stop) {
    const T* rows[kRows];
    FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) rows[m] = a[m];
    b += start * b_stride;
#pragma GCC unroll 2
    for (int64_t k = start; k < stop; ++k, b += b_stride) {
      Vector<T> right[kVectors];
      FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) right[n] = Load(b + n * kLanes<T>);
      FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) {
        const T left = rows[m][k];
        FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) sums[m][n] += left * right[n];
      }
    }
  }

  // Calls body(row, column, sum) for each vector.
  template <class Body>
  FLAXLAP_INLINE void Each(Body body) {
    FLAXLAP_UNROLL for (int m = 0; m < kRows; ++m) {
      FLAXLAP_UNROLL for (int n = 0; n < kVectors; ++n) body(m, n * kLanes<T>, sums[m][n]);
    }
  }

  // Writes so many `columns` into each row, from `column` on. Only the last vector can be partial.
  FLAXLAP_INLINE void Write(T* const* to, int64_t column, int64_t columns) {
    constexpr int kLast = (kVectors - 1) * kLanes<T>;
    const Part last{static_cast<int>(std::min<int64_t>(columns - kLast, kLanes<T>))};
    Each([=](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
      T* place = to[m] + column + n;
      n == kLast&& last.lanes < kLanes<T> ? Store(place, sum, last) : Store(place, sum);
    });
  }
};

template <class T, int kRows, int kVectors, class Body>
__attribute__((noinline)) void RunTile(int64_t row, Body& body) {
  Tile<T, kRows, kVectors> tile;
  body(row, tile);
}

template <class T, int kRows, int kVectors, class Body>
FLAXLAP_INLINE void RunTileOfHeight(int64_t row, int64_t height, Body& body) {
  if (height == kRows) return RunTile<T, kRows, kVectors>(row, body);
  if constexpr (kRows > 1) RunTileOfHeight<T, kRows - 1, kVectors>(row, height, body);
}

// Calls body(first row, zeroed tile) over a panel of at most kPanel columns.
template <class T, int kVectors = kTileVectors, class Body>
void ForTiles(int64_t rows, int64_t columns, Body body) {
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes<T>) return ForTiles<T, kVectors - 1>(rows, columns, body);
  }
  for (int64_t row = 0; row < rows;) {
    // A short tile cannot hide the latency of its additions, so the last two share their rows evenly.
    const int64_t left = rows - row;
    const int64_t height = left >= 2 * kTileRows ? kTileRows : left > kTileRows ? (left + 1) / 2 : left;
    RunTileOfHeight<T, kTileRows, kVectors>(row, height, body);
    row += height;
  }
}

// The factors of a product. The rows of b are padded to whole vectors, and contiguous.
template <class T>
struct Factors {
  const T* a;
  int64_t a_stride;
  const T* b;
};

// Sets `c` to `scale` times the sum of the products, or adds that to it. It is laid out as `b` is.
template <class T, size_t kCount>
void Multiply(const Factors<T> (&products)[kCount], T* c, int64_t rows, int64_t depth, int64_t columns,
              T scale, bool accumulate) {
  const int64_t stride = Padded<T>(columns);
  for (int64_t column = 0; column < columns; column += kPanel<T>) {
    ForTiles<T>(rows, columns - column, [&](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
      for (const Factors<T>& product : products) {
        const T* lines[kTileRows];
        for (size_t m = 0; m < std::size(tile.sums); ++m) lines[m] = product.a + (row + m) * product.a_stride;
        tile.Add(lines, product.b + column, stride, 0, depth);
      }
      T* const corner = c + row * stride + column;
      const int64_t step = stride;
      const T factor = scale;
      const bool adds = accumulate;
      tile.Each([&](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
        T* to = corner + m * step + n;
        Store(to, adds ? Load(to) + factor * sum : factor * sum);
      });
    });
  }
}
