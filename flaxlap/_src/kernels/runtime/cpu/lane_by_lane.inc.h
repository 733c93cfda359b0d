// Partial loads and stores, and square roots, with no special instructions, for vectors of kVectorBytes.

template <class T>
FLAXLAP_INLINE auto LoadPart(const T* from, int lanes) {
  typedef T Lanes __attribute__((vector_size(kVectorBytes)));
  Lanes v = {};
  for (int i = 0; i < lanes; ++i) v[i] = from[i];
  return v;
}

template <class T, class Lanes>
FLAXLAP_INLINE void StorePart(T* to, Lanes v, int lanes) {
  for (int i = 0; i < lanes; ++i) to[i] = v[i];
}

template <class Lanes>
FLAXLAP_INLINE Lanes Sqrt(Lanes v) {
  for (size_t i = 0; i < sizeof v / sizeof v[0]; ++i) v[i] = std::sqrt(v[i]);
  return v;
}
