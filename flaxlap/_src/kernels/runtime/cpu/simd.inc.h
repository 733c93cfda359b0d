// Vectors of the including instruction set's width. It defines kVectorBytes, LoadPart and StorePart.

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;

// Integers as wide as T, which is also what a comparison gives.
template <class T>
using Word = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using Bits = Vector<Word<T>>;

template <class T>
FLAXLAP_INLINE Vector<T> Abs(Vector<T> v) {
  return (Vector<T>)((Bits<T>)v & std::numeric_limits<Word<T>>::max());
}

// These say which lanes of a vector hold data: all, or the first few at the end of a row. The rest load as
// zero.
struct Whole {};
struct Part {
  int lanes;
};

template <class T>
FLAXLAP_INLINE Vector<T> Load(const T* from, Whole = {}) {
  Vector<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
FLAXLAP_INLINE Vector<T> Load(const T* from, Part part) {
  return (Vector<T>)LoadPart(from, part.lanes);
}

template <class T>
FLAXLAP_INLINE void Store(T* to, Vector<T> v, Whole = {}) {
  __builtin_memcpy(to, &v, sizeof v);
}

template <class T>
FLAXLAP_INLINE void Store(T* to, Vector<T> v, Part part) {
  StorePart(to, v, part.lanes);
}

// Loads booleans as ones and zeros.
template <class T>
FLAXLAP_INLINE Vector<T> LoadFlags(const bool* from, Part part) {
  T flags[kLanes<T>] = {};
  for (int i = 0; i < part.lanes; ++i) flags[i] = reinterpret_cast<const uint8_t*>(from)[i];
  return Load(flags);
}

template <class T>
FLAXLAP_INLINE Vector<T> LoadFlags(const bool* from, Whole) {
  return LoadFlags<T>(from, Part{kLanes<T>});
}

// Calls body(start, Whole or Part) over a row.
template <class T, class Body>
FLAXLAP_INLINE void ForVectors(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= size; i += kLanes<T>) body(i, Whole{});
  if (i < size) body(i, Part{static_cast<int>(size - i)});
}

template <class T, int kBytes>
FLAXLAP_INLINE T SumHalves(const void* from) {
  if constexpr (kBytes == sizeof(T)) {
    return *static_cast<const T*>(from);
  } else {
    typedef T Half __attribute__((vector_size(kBytes / 2)));
    Half halves[2];
    __builtin_memcpy(halves, from, kBytes);
    const Half sum = halves[0] + halves[1];
    return SumHalves<T, kBytes / 2>(&sum);
  }
}

template <class T>
FLAXLAP_INLINE T Sum(Vector<T> v) {
  return SumHalves<T, kVectorBytes>(&v);
}

template <class T>
FLAXLAP_INLINE Vector<T> Larger(Vector<T> a, Vector<T> b) {
  return b > a ? b : a;
}

// Picks lanes from `a` and then `b`, which are numbered through. Pick(lane) gives the source of each lane.
template <class T, int (*Pick)(int), int... kLane>
FLAXLAP_INLINE Vector<T> Shuffle(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Pick(kLane)...});
#endif
}

// Two rows of a square of vectors exchange the blocks of kBlock lanes that lie off their diagonal.
template <class T, int kBlock>
struct BlockSwap {
  static constexpr int Upper(int lane) { return lane & kBlock ? kLanes<T> + lane - kBlock : lane; }
  static constexpr int Lower(int lane) { return lane & kBlock ? kLanes<T> + lane : lane + kBlock; }
};

// Transposes a square of vectors in place.
template <class T, int kBlock = kLanes<T> / 2>
FLAXLAP_INLINE void Transpose(Vector<T>* rows) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>();
  _Pragma("GCC unroll 16") for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kBlock) continue;
    const Vector<T> upper = rows[i], lower = rows[i + kBlock];
    rows[i] = Shuffle<T, BlockSwap<T, kBlock>::Upper>(upper, lower, kAll);
    rows[i + kBlock] = Shuffle<T, BlockSwap<T, kBlock>::Lower>(upper, lower, kAll);
  }
  if constexpr (kBlock > 1) Transpose<T, kBlock / 2>(rows);
}

// Returns the largest lane, if none is NaN.
template <class T, int kBlock = kLanes<T> / 2>
FLAXLAP_INLINE T Largest(Vector<T> v) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes<T>>();
  v = Larger<T>(v, Shuffle<T, BlockSwap<T, kBlock>::Lower>(v, v, kAll));
  if constexpr (kBlock > 1) return Largest<T, kBlock / 2>(v);
  return v[0];
}

template <class T>
constexpr int64_t Padded(int64_t size) {
  return (size + kLanes<T> - 1) / kLanes<T> * kLanes<T>;
}

// Copies a row into scratch memory, with zeros up to a whole vector.
template <class T>
FLAXLAP_INLINE void CopyPadded(const T* from, int64_t size, T* to) {
  ForVectors<T>(size, [&](int64_t i, auto part) { Store(to + i, Load(from + i, part)); });
}
