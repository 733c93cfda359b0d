// What is particular to AVX2 with FMA.

constexpr int kVectorBytes = 32;
constexpr int kTileVectors = 2;  // With this, 12 of the 16 registers hold sums.

FLAXLAP_INLINE __m256i FirstWords(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

FLAXLAP_INLINE __m256 LoadPart(const float* from, int lanes) {
  return _mm256_maskload_ps(from, FirstWords(lanes));
}
FLAXLAP_INLINE __m256d LoadPart(const double* from, int lanes) {
  return _mm256_maskload_pd(from, FirstWords(2 * lanes));
}

// Masked stores are microcoded on AMD processors; plain ones of 16, 8 and 4 bytes are several times faster.
FLAXLAP_INLINE void StorePart(float* to, __m256 v, int lanes) {
  __m128 half = _mm256_castps256_ps128(v);
  if (lanes & 4) {
    _mm_storeu_ps(to, half);
    half = _mm256_extractf128_ps(v, 1);
  }
  if (lanes & 2) {
    _mm_storeu_si64(to + (lanes & 4), _mm_castps_si128(half));
    half = _mm_movehl_ps(half, half);
  }
  if (lanes & 1) {
    const float last = _mm_cvtss_f32(half);
    __builtin_memcpy(to + (lanes & 6), &last, sizeof last);
  }
}
FLAXLAP_INLINE void StorePart(double* to, __m256d v, int lanes) {
  StorePart(reinterpret_cast<float*>(to), _mm256_castpd_ps(v), 2 * lanes);
}

FLAXLAP_INLINE __m256 Sqrt(__m256 v) { return _mm256_sqrt_ps(v); }
FLAXLAP_INLINE __m256d Sqrt(__m256d v) { return _mm256_sqrt_pd(v); }
