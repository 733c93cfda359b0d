// Partial loads and stores with no special instructions, for vectors of kVectorBytes.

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
