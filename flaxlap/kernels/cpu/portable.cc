// The kernels for any processor, on 16-byte vectors.
#include "flaxlap/kernels/cpu/workers.h"

namespace flaxlap::cpu::portable {

constexpr int kVectorBytes = 16;
constexpr int kTileVectors = 2;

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

#include "flaxlap/kernels/cpu/kernels.inc.h"

}  // namespace flaxlap::cpu::portable
