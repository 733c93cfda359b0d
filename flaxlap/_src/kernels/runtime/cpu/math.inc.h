// Elementary functions of vectors, good to a few units in the last place over their whole range.

template <class T>
struct Math {
  using V = Vector<T>;
  using I = Bits<T>;
  using U = Vector<std::make_unsigned_t<Word<T>>>;  // This may wrap around, as on the bits of a NaN.
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();
  static constexpr Word<T> kSignBit = std::numeric_limits<Word<T>>::min();
  // Adding this rounds to a whole number, which then stands in the low bits.
  static constexpr T kRounder = T(3) * (Word<T>{1} << (kMantissa - 1));
  // These constants are sums of parts. All but the last have exact products with the integers that occur.
  static constexpr T kLog2[] = {kSingle ? 0x1.62ep-1 : 0x1.62e42ffp-1,
                                T(kSingle ? 0x1.0bfbe8e7bcd5ep-15 : -0x1.718432a1b0e26p-35)};
  static constexpr T kHalfPi[] = {
      kSingle ? 0x1.92p+0 : 0x1.921fb544p+0, kSingle ? 0x1.fb4p-12 : 0x1.0b4611a6p-34,
      kSingle ? 0x1.444p-24 : 0x1.3198a2ep-69, T(kSingle ? 0x1.68c234c4c6629p-39 : 0x1.b839a252049c1p-104)};

  static FLAXLAP_INLINE V All(T x) { return x - V{}; }
  // A NaN stays as it is.
  static FLAXLAP_INLINE V Clamp(V x, T low, T high) {
    x = All(low) > x ? All(low) : x;
    return All(high) < x ? All(high) : x;
  }
  static FLAXLAP_INLINE V WithSignOf(V magnitude, V x) { return (V)((I)magnitude | ((I)x & kSignBit)); }
  static FLAXLAP_INLINE V PowerOfTwo(I n) { return (V)(((U)n + kBias) << kMantissa); }

  static constexpr double Factorial(int n) { return n < 2 ? 1 : n * Factorial(n - 1); }
  static constexpr double Alternating(int k) { return k % 2 ? -1 : 1; }
  static constexpr double ExpTerm(int k) { return 1 / Factorial(k + 2); }
  static constexpr double SinTerm(int k) { return -Alternating(k) / Factorial(2 * k + 3); }
  static constexpr double CosTerm(int k) { return -Alternating(k) / Factorial(2 * k + 2); }
  static constexpr double LogTerm(int k) { return 2.0 / (2 * k + 3); }
  static constexpr double ErfTerm(int k) {
    return 1.1283791670955126 * Alternating(k) / (Factorial(k) * (2 * k + 1));
  }
  // These terms interpolate (1 + 2 x) exp(x^2) erfc(x) at the Chebyshev points of u = (x - 3) / (x + 3).
  static constexpr double ErfcTerm(int k) {
    constexpr double kShort[] = {1.25300806,    -0.135620214,    -0.0475622517,  0.129627175,
                                 -0.119274519,  0.0684107595,    -0.0237656922,  0.00228495215,
                                 0.00187749465, -0.000513159436, -9.35106292e-05};
    constexpr double kLong[] = {
        1.2530080582697296,     -0.1356211061245812,     -0.047562294353418973,   0.12964515870276264,
        -0.11927366341681594,   0.06830802734392144,     -0.023770514890662273,   0.0025293918167996628,
        0.0018886900908332905,  -0.00077983227727425471, -0.00010515828085467254, 0.00012509937435915822,
        4.944031214882928e-06,  -2.0100627664406107e-05, -7.1861493963036221e-07, 3.4725202800655189e-06,
        3.3649033965298255e-07, -6.1677094935509637e-07, -1.2038713923616526e-07, 1.0195717375790894e-07,
        2.7779061599708634e-08, -1.3361953304404018e-08, -3.1695920395535218e-09, 9.9488209475371949e-10};
    return kSingle ? kShort[k] : kLong[k];
  }

  // Returns the sum of Term(k) x^k over the first kCount terms.
  template <double (*Term)(int), int kCount, int k = 0>
  static FLAXLAP_INLINE V Series(V x) {
    constexpr T kTerm = Term(k);
    if constexpr (k + 1 == kCount) {
      return All(kTerm);
    } else {
      return Series<Term, kCount, k + 1>(x) * x + kTerm;
    }
  }

  // Returns q, with exp(x) = 2^n (1 + q).
  static FLAXLAP_INLINE V ReducedExp(V x, I& n) {
    const V shifted = x * T(1.4426950408889634) + kRounder, whole = shifted - kRounder;
    n = (I)((U)shifted - (U)All(kRounder));
    const V r = x - whole * kLog2[0] - whole * kLog2[1];
    return r * r * Series<ExpTerm, kSingle ? 6 : 12>(r) + r;
  }

  static FLAXLAP_INLINE V Exp(V x) {
    I n;
    const V q = ReducedExp(Clamp(x, kSingle ? -105 : -746, kSingle ? 89 : 710), n);
    return (q + 1) * PowerOfTwo(n >> 1) * PowerOfTwo(n - (n >> 1));
  }

  // Returns (exp(x) - 1) / 2, for x within the range of exp.
  static FLAXLAP_INLINE V HalfExpm1(V x) {
    I n;
    const V q = ReducedExp(x, n), half = PowerOfTwo((I)((U)n - 1));
    return half * q + (half - T(0.5));
  }

  static FLAXLAP_INLINE V Expm1(V x) {
    return Abs<T>(x) < T(0x1p-60) ? x : 2 * HalfExpm1(Clamp(x, -60, kSingle ? 89 : 710));
  }

  static FLAXLAP_INLINE V Tanh(V x) {
    const V size = Abs<T>(x), bounded = All(20) < size ? All(20) : size;
    const V e = HalfExpm1(bounded + bounded);
    return WithSignOf(e / (e + 1), x);
  }

  static FLAXLAP_INLINE V Logistic(V x) { return 1 / (1 + Exp(-x)); }

  static FLAXLAP_INLINE V Log(V x) {
    const I subnormal = x < std::numeric_limits<T>::min();
    const I bits = (I)Abs<T>(subnormal ? x * T(0x1p60) : x);
    // This writes x as 2^n (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    const I n = (bits - (I)All(0.7071067811865476)) >> kMantissa;
    const V f = (V)((U)bits - ((U)n << kMantissa)) - 1;
    const V whole = (V)(n - (subnormal & 60) + (I)All(kRounder)) - kRounder;
    const V s = f / (2 + f), tail = s * s * Series<LogTerm, kSingle ? 4 : 10>(s * s);
    const V y = whole * kLog2[0] + (f - (s * (f - tail) - whole * kLog2[1]));
    const V not_positive = x == 0 ? All(-kInfinity) : All(std::numeric_limits<T>::quiet_NaN());
    return x > 0 ? (x < kInfinity ? y : x) : not_positive;
  }

  static FLAXLAP_INLINE V Log1p(V x) {
    const V u = 1 + x, y = Log(u);
    return Abs<T>(y) < 40 ? y + (x - (u - 1)) / u : y;
  }

  // Sine returns sin(x + kQuarters pi / 2), for |x| up to kLargestAngle.
  static constexpr T kLargestAngle = kSingle ? 0x1p13 : 0x1p20;
  template <int kQuarters>
  static FLAXLAP_INLINE V Sine(V x) {
    const V shifted = x * T(0.6366197723675814) + kRounder, whole = shifted - kRounder;
    const I quadrant = ((I)shifted & 3) + kQuarters;
    const V r = x - whole * kHalfPi[0] - whole * kHalfPi[1] - whole * kHalfPi[2] - whole * kHalfPi[3],
            z = r * r;
    const V y = (quadrant & 1) != 0 ? z * Series<CosTerm, kSingle ? 5 : 8>(z) + 1
                                    : r * z * Series<SinTerm, kSingle ? 4 : 8>(z) + r;
    return (quadrant & 2) != 0 ? -y : y;
  }

  static FLAXLAP_INLINE V Erfc(V x) {
    const V a = Clamp(Abs<T>(x), 0, 28);
    // a^2 = high^2 + (a - high) (a + high), and the first part is exact.
    const V high = (V)((I)a & -(Word<T>{1} << (kMantissa / 2 + 1)));
    const V scaled = Series<ErfcTerm, kSingle ? 11 : 24>((a - 3) / (a + 3)) / (1 + 2 * a);
    const V y = scaled * Exp((high - a) * (high + a)) * Exp(-high * high);
    return x < 0 ? 2 - y : y;
  }

  static FLAXLAP_INLINE V Erf(V x) {
    const V a = Abs<T>(x);
    return a < 1 ? x * Series<ErfTerm, kSingle ? 11 : 18>(x * x) : WithSignOf(1 - Erfc(a), x);
  }
};
