// Applies the elementwise functions of a program to rows.

#include "flaxlap/_src/kernels/runtime/cpu/math.inc.h"

template <class T, class Body>
FLAXLAP_INLINE void Map(T* to, const T* a, const T* b, int64_t size, Body body) {
  for (int64_t i = 0; i < size; i += kLanes<T>) Store(to + i, body(Load(a + i), Load(b + i)));
}

template <class T, int kQuarters>
void MapSine(T* to, const T* angles, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    const Vector<T> x = Load(angles + i);
    Store(to + i, Math<T>::template Sine<kQuarters>(x));
    if (!Sum<Word<T>>(Abs<T>(x) > Math<T>::kLargestAngle)) continue;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (std::abs(x[lane]) > Math<T>::kLargestAngle)
        to[i + lane] = kQuarters ? std::cos(x[lane]) : std::sin(x[lane]);
    }
  }
}

// Sets `to` to function(a, b, c), in whole vectors. A truth value is 1 or 0.
template <class T>
__attribute__((noinline)) void Apply(Function function, T* to, const T* a, const T* b, const T* c,
                                     int64_t size) {
  using M = Math<T>;
  using V = Vector<T>;
  const V one = M::All(1), zero = {};
#define FLAXLAP_CASE(name, value) \
  case name:                      \
    return Map(to, a, b, size, [=](V x, V y) FLAXLAP_INLINE_LAMBDA -> V { return value; })
  switch (function) {
    FLAXLAP_CASE(kDiv, x / y);
    FLAXLAP_CASE(kMax, x != x ? x : x > y ? x : y);
    FLAXLAP_CASE(kMin, x != x ? x : x < y ? x : y);
    FLAXLAP_CASE(kEq, x == y ? one : zero);
    FLAXLAP_CASE(kNe, x != y ? one : zero);
    FLAXLAP_CASE(kLt, x < y ? one : zero);
    FLAXLAP_CASE(kLe, x <= y ? one : zero);
    // This clears the bits below b, which is a power of two.
    FLAXLAP_CASE(kClearBits, (V)((Bits<T>)x & -static_cast<Word<T>>(*b)));
    FLAXLAP_CASE(kAbs, Abs<T>(x));
    FLAXLAP_CASE(kSign, Abs<T>(x) > 0 ? M::WithSignOf(one, x) : x);
    FLAXLAP_CASE(kIsFinite, Abs<T>(x) < M::kInfinity ? one : zero);
    FLAXLAP_CASE(kSqrt, (V)Sqrt(x));
    FLAXLAP_CASE(kRsqrt, 1 / (V)Sqrt(x));
    FLAXLAP_CASE(kExp, M::Exp(x));
    FLAXLAP_CASE(kExpm1, M::Expm1(x));
    FLAXLAP_CASE(kLog, M::Log(x));
    FLAXLAP_CASE(kLog1p, M::Log1p(x));
    FLAXLAP_CASE(kTanh, M::Tanh(x));
    FLAXLAP_CASE(kLogistic, M::Logistic(x));
    FLAXLAP_CASE(kErf, M::Erf(x));
    FLAXLAP_CASE(kErfc, M::Erfc(x));
#undef FLAXLAP_CASE
    case kSin:
      return MapSine<T, 0>(to, a, size);
    case kCos:
      return MapSine<T, 1>(to, a, size);
    case kSelect:
      for (int64_t i = 0; i < size; i += kLanes<T>)
        Store(to + i, Load(a + i) != 0 ? Load(c + i) : Load(b + i));
      return;
    case kPow:  // XLA has no vector code for pow and atan2 either.
      for (int64_t i = 0; i < size; ++i) to[i] = std::pow(a[i], b[i]);
      return;
    case kAtan2:
      for (int64_t i = 0; i < size; ++i) to[i] = std::atan2(a[i], b[i]);
      return;
  }
}
