// Twelve chains hide the latency of two multiply-add units.

inline int64_t MultiplyAdd(int64_t steps) {
  constexpr int kChains = 12;
  volatile float unknown = 0.5f;  // The compiler cannot know this, so it must do the work.
  Vector<float> sums[kChains];
  const Vector<float> factor = unknown - Vector<float>{};
  for (Vector<float>& sum : sums) sum = unknown - Vector<float>{};
  for (int64_t step = 0; step < steps; ++step) {
    _Pragma("GCC unroll 12") for (int i = 0; i < kChains; ++i) sums[i] = sums[i] * factor + factor;
  }
  _Pragma("GCC unroll 12") for (int i = 0; i < kChains; ++i) unknown = Sum<float>(sums[i]);
  return 2 * steps * kChains * kLanes<float>;
}
