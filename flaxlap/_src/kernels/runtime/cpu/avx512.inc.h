// What is particular to AVX-512. With FLAXLAP_EMULATE_AVX512, for tests, its vectors and tiles need only
// AVX2.

constexpr int kVectorBytes = 64;
constexpr int kTileVectors = 4;  // With this, 24 of the 32 registers hold sums.

#ifdef FLAXLAP_EMULATE_AVX512
#include "flaxlap/_src/kernels/runtime/cpu/lane_by_lane.inc.h"
#else
FLAXLAP_INLINE __m512 LoadPart(const float* from, int lanes) {
  return _mm512_maskz_loadu_ps((1u << lanes) - 1, from);
}
FLAXLAP_INLINE __m512d LoadPart(const double* from, int lanes) {
  return _mm512_maskz_loadu_pd((1u << lanes) - 1, from);
}
FLAXLAP_INLINE void StorePart(float* to, __m512 v, int lanes) {
  _mm512_mask_storeu_ps(to, (1u << lanes) - 1, v);
}
FLAXLAP_INLINE void StorePart(double* to, __m512d v, int lanes) {
  _mm512_mask_storeu_pd(to, (1u << lanes) - 1, v);
}
FLAXLAP_INLINE __m512 Sqrt(__m512 v) { return _mm512_sqrt_ps(v); }
FLAXLAP_INLINE __m512d Sqrt(__m512d v) { return _mm512_sqrt_pd(v); }
#endif
