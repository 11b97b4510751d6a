// Elementary functions. The common ones are vectorized, and within 3 ulp; the rest come from the C
// library. Single precision uses minimax fits, and double precision mostly the Taylor series.
#pragma once

#include "codegen/cpu/prelude/arithmetic.h"

namespace graphopt::generated {

template <class V>
constexpr Lane<V> by_precision(double single, double twice) {
  return static_cast<Lane<V>>(kIsSingle<V> ? single : twice);
}

template <class V>
constexpr int kFractionBits = kIsSingle<V> ? 23 : 52;
// Adding this leaves the nearest integer in the low bits.
template <class V>
constexpr Lane<V> kRounder = by_precision<V>(0x1.8p23, 0x1.8p52);
template <class V>
constexpr Lane<V> kLn2High = by_precision<V>(0x1.63p-1, 0x1.62e42feep-1);
template <class V>
constexpr Lane<V> kLn2Low = by_precision<V>(-0x1.bd0106p-13, 0x1.a39ef35793c76p-33);

// Kernels are compiled without contraction, so that an expression gives the same bits wherever it
// is fused. Only these functions ask for it.
template <class V>
GRAPHOPT_INLINE V fma(V a, V b, V c) {
#ifdef GRAPHOPT_AVX512
  if constexpr (sizeof(V) == 64 && kIsSingle<V>)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
  if constexpr (sizeof(V) == 64 && !kIsSingle<V>)
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);
#endif
#ifdef __FMA__
  if constexpr (sizeof(V) == 32 && kIsSingle<V>) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 32 && !kIsSingle<V>) return __builtin_ia32_vfmaddpd256(a, b, c);
  if constexpr (sizeof(V) == 16 && kIsSingle<V>) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (sizeof(V) == 16 && !kIsSingle<V>) return __builtin_ia32_vfmaddpd(a, b, c);
  if constexpr (!IsVector<V>)
    return kIsSingle<V> ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c);
#endif
  return (a * b) + c;
}

// The coefficients start with the highest power's.
template <class V, class... Rest>
GRAPHOPT_INLINE V polynomial(V x, double first, Rest... rest) {
  V sum = all<V>(first);
  ((sum = fma(sum, x, all<V>(rest))), ...);
  return sum;
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }
constexpr double alternating(int n) { return n % 2 == 0 ? 1 : -1; }

// The sum of Coefficient(k) x^(k - First), for k from First to Last.
template <auto Coefficient, int First, int Last, class V>
GRAPHOPT_INLINE V series(V x) {
  constexpr auto kOwn = static_cast<Lane<V>>(Coefficient(First));
  if constexpr (First == Last) {
    return all<V>(kOwn);
  } else {
    return fma(series<Coefficient, First + 1, Last>(x), x, all<V>(kOwn));
  }
}

constexpr double exp_term(int k) { return 1 / factorial(k); }
constexpr double atanh_term(int k) { return 2.0 / ((2 * k) + 1); }
constexpr double sin_term(int k) { return alternating(k) / factorial((2 * k) + 1); }
constexpr double cos_term(int k) { return alternating(k) / factorial(2 * k); }
constexpr double erf_term(int k) {
  return k == 0 ? 0.12837916709551258
                : 1.1283791670955126 * alternating(k) / (factorial(k) * ((2 * k) + 1));
}

// NaN passes through.
template <class V>
GRAPHOPT_INLINE V at_most(V x, Lane<V> high) {
  return all<V>(high) < x ? all<V>(high) : x;
}

// e^x is 2^power * (1 + excess).
template <class V>
struct Exponential {
  V power;
  V excess;
};

template <class V>
GRAPHOPT_INLINE Exponential<V> split_exponential(V x) {
  const V power = fma(x, all<V>(0x1.71547652b82fep0), all<V>(kRounder<V>)) - kRounder<V>;
  const V r = fma(power, all<V>(-kLn2Low<V>), fma(power, all<V>(-kLn2High<V>), x));
  if constexpr (kIsSingle<V>) {
    return {
        power,
        fma(r * r, polynomial(r, 0.00139465544, 0.00836664438, 0.0416662805, 0.16666542, 0.5), r)};
  } else {
    return {power, fma(r * r, series<exp_term, 2, 13>(r), r)};
  }
}

// x * 2^power, in two steps, so that the result may be subnormal or infinite.
template <class V>
GRAPHOPT_INLINE V scale(V x, V power) {
#ifdef GRAPHOPT_AVX512
  if constexpr (sizeof(V) == 64 && kIsSingle<V>)
    return __builtin_ia32_scalefps512_mask(x, power, x, -1, 4);
#endif
  constexpr int kBias = kIsSingle<V> ? 127 : 1023;
  const auto whole =
      bits_as<BitsOf<V>>(power + kRounder<V>) - bits_as<Lane<BitsOf<V>>>(kRounder<V>);
  const auto half = whole >> 1;
  return x * bits_as<V>((half + kBias) << kFractionBits<V>) *
         bits_as<V>((whole - half + kBias) << kFractionBits<V>);
}

template <class V>
GRAPHOPT_INLINE V exp(V x) {
  // Zero is chosen, not computed: on some CPUs each underflow costs a hundred cycles.
  const auto vanishes = x < by_precision<V>(-104, -746);
  const auto [power, excess] =
      split_exponential(vanishes ? V{} : at_most(x, by_precision<V>(89, 710)));
  return vanishes ? V{} : scale(excess + 1, power);
}

template <class V>
GRAPHOPT_INLINE V expm1(V x) {
  const auto [power, excess] =
      split_exponential(at_most(-at_most(-x, 40), by_precision<V>(89, 710)));
  const V half = scale(all<V>(0.5), power);
  return abs(x) < by_precision<V>(0x1p-25, 0x1p-54) ? x : fma(half, excess, half - 0.5F) * 2;
}

template <class V>
GRAPHOPT_INLINE V tanh(V x) {
  const auto [power, excess] = split_exponential(2 * at_most(abs(x), 20));
  const V whole = scale(all<V>(1), power);
  const V rise = fma(whole, excess, whole - 1);
  return copysign(rise / (rise + 2), x);
}

template <class V>
GRAPHOPT_INLINE V log(V x) {
  using Bits = Lane<BitsOf<V>>;
  constexpr auto kSqrtHalf = __builtin_bit_cast(Bits, static_cast<Lane<V>>(0.7071067811865476));
  constexpr Bits kFraction = (Bits{1} << kFractionBits<V>)-1;
  constexpr Lane<V> kInfinity = __builtin_inff();
  const auto is_subnormal = x < by_precision<V>(0x1p-126, 0x1p-1022);
  const auto bits = bits_as<BitsOf<V>>(is_subnormal ? x * 0x1p60F : x) - kSqrtHalf;
  const V power = convert<Lane<V>>(bits >> kFractionBits<V>) - (is_subnormal ? all<V>(60) : V{});
  // log(1 + f) is 2 atanh(s), and 2 s is f - f s.
  const V f = bits_as<V>((bits & kFraction) + kSqrtHalf) - 1;
  const V s = f / (f + 2);
  const V higher = kIsSingle<V> ? polynomial(s * s, 0.298721522, 0.399775267, 0.666667759)
                                : series<atanh_term, 1, 10>(s * s);
  const V result =
      fma(power, all<V>(kLn2High<V>), fma(s, fma(s * s, higher, -f), power * kLn2Low<V>) + f);
  const V special = x == 0 ? all<V>(-kInfinity) : (x < 0 ? all<V>(__builtin_nanf("")) : x);
  return x > 0 && x < kInfinity ? result : special;
}

// The second term restores what rounding 1 + x lost.
template <class V>
GRAPHOPT_INLINE V log1p(V x) {
  const V sum = x + 1;
  const V lost = sum > 0 && sum < by_precision<V>(0x1p25, 0x1p54) ? (x - (sum - 1)) / sum : V{};
  return sum == 1 ? x : log(sum) + lost;
}

// For single precision, to which double precision gives the bits that this formula loses.
template <class V>
GRAPHOPT_INLINE V pow_by_logarithm(V a, V b) {
  if constexpr (2 * sizeof(V) > kVectorBytes) {
    const auto x = bits_as<Halves<V>>(a);
    const auto y = bits_as<Halves<V>>(b);
    return bits_as<V>(Halves<V>{pow_by_logarithm(x.low, y.low), pow_by_logarithm(x.high, y.high)});
  } else {
    return convert<f32>(exp(convert<f64>(b) * log(convert<f64>(a))));
  }
}

template <class V>
GRAPHOPT_INLINE V pow(V a, V b) {
  if constexpr (!kIsFloat<V>) {
    return integer_pow(a, b);
  } else if constexpr (!kIsSingle<V>) {
    return libm_pow(a, b);
  } else {
    const auto is_plain = mask(bits_as<BitsOf<V>>(a) >= 0 && abs(b) < __builtin_inff() && b != 0);
    const V value = pow_by_logarithm(a, b);
    return any(~is_plain) ? select(is_plain, value, libm_pow(a, b)) : value;
  }
}

#ifdef GRAPHOPT_AVX512
// A polynomial for each quarter of [0, 4). One instruction looks a coefficient up for all lanes, so
// this takes less than half the time of the general formula.
GRAPHOPT_INLINE Vec<f32, 16> erf_in_pieces(Vec<f32, 16> x) {
  using V = Vec<f32, 16>;
  constexpr V kCoefficients[] = {
      {-0.0247335043, -0.0524474606, -0.0298493933, 0.0156883169, -0.00291661266, 0.0378997959,
       0.0361652598, 0.0235612728, 0.0267684199, 0.0209240597, -0.0390330479, 0.0108301751,
       -0.0299170725, 0.0143632246, 0.0358919837, -0.00708415778},
      {0.121845551, 0.084803462, -0.00522770174, -0.0799925104, -0.0577839129, -0.0600369163,
       -0.0307719819, -0.0075509171, -0.00941301882, -0.00883284304, 0.0358101204, -0.00714328187,
       0.0248633809, -0.0115127973, -0.0291242879, 0.0057637319},
      {-0.00159836654, 0.125923619, 0.186491832, 0.158198789, 0.0651337951, -0.00217061793,
       -0.0393887386, -0.0434426405, -0.0273097567, -0.0129861338, -0.0179287363, -0.000189370548,
       -0.00850992277, 0.00340382126, 0.00905753393, -0.00180973113},
      {-0.375986755, -0.309040785, -0.146928728, 0.0257298928, 0.139009014, 0.166938752,
       0.137952745, 0.0894418061, 0.0471456572, 0.020809805, 0.00974812638, 0.00230188575,
       0.0019098859, -0.000357367273, -0.00132637064, 0.000277384999},
      {-5.30355919e-06, -0.265011847, -0.439359993, -0.482124388, -0.415155321, -0.295607954,
       -0.178336427, -0.0923033804, -0.0412551388, -0.0160035212, -0.00554774189, -0.00157890783,
       -0.000499523536, -5.45445109e-05, 8.08955228e-05, -2.29515572e-05},
      {1.12837923, 1.06001437, 0.878781676, 0.642928839, 0.415109009, 0.236519769, 0.118928432,
       0.0527733304, 0.0206645168, 0.00714023504, 0.00218147459, 0.000585236528, 0.000141809011,
       2.79293545e-05, 2.28098088e-06, 1.49540176e-06},
      {0, 0.276326388, 0.520499885, 0.711155653, 0.842700779, 0.92290014, 0.966105163, 0.986671686,
       0.995322287, 0.998537302, 0.999593019, 0.999899387, 0.999977887, 0.999995708, 0.999999285,
       0.999999881}};
  const V size = at_most(abs(x), 0x1.fffffep1F);
  const auto piece = convert<i32>(size * 4);
  const V rest = fma(convert<f32>(piece), all<V>(-0.25F), size);
  V sum = shuffle(kCoefficients[0], kCoefficients[0], piece);
#pragma GCC unroll 6
  for (int power = 1; power < 7; ++power)
    sum = fma(sum, rest, shuffle(kCoefficients[power], kCoefficients[power], piece));
  return copysign(sum, x);
}
#endif

template <class V>
GRAPHOPT_INLINE V erf(V x) {
#ifdef GRAPHOPT_AVX512
  // Every width takes the same way, so that a value has the same bits wherever it is fused.
  if constexpr (kIsSingle<V> && sizeof(V) == 64) return erf_in_pieces(x);
  if constexpr (kIsSingle<V> && sizeof(V) < 64) {
    Vec<f32, 16> wide{};
    __builtin_memcpy(&wide, &x, sizeof x);
    wide = erf_in_pieces(wide);
    __builtin_memcpy(&x, &wide, sizeof x);
    return x;
  }
#endif
  const V size = at_most(abs(x), by_precision<V>(4, 6));
  V near;        // erf(x)/x - 1, below 1
  V complement;  // erfc(x), above
  if constexpr (kIsSingle<V>) {
    near = polynomial(size * size, 7.88912294e-05, -0.000802084222, 0.00518953567, -0.0268544443,
                      0.112836003, -0.37612626, 0.128379166);
    const auto [power, excess] =
        split_exponential(polynomial(size, 0.00018557407, -0.00293960795, 0.0218053199,
                                     -0.103037372, -0.638225675, -1.12704003, -0.000353718759));
    complement = scale(excess + 1, power);
  } else {
    near = series<erf_term, 0, 18>(size * size);
    complement =
        exp(-size * size) *
        polynomial((size - 2.5) / (size + 2.5), 8.134380709229634e-08, -1.562525850774316e-06,
                   -2.2842173094341345e-06, 7.484801178526281e-06, 1.8609712314617464e-05,
                   -3.4172229273553035e-05, -0.00012887649615317198, 0.00022837955896605415,
                   0.0008759154019168855, -0.002642365927759658, -0.0039937011641469865,
                   0.0399225390747838, -0.12503305237885554, 0.251713193217456, -0.3717367339489732,
                   0.21080636406114356);
  }
  return copysign(size < 1 ? fma(size, near, size) : 1 - complement, x);
}

// sin(x + quarter_turns * pi/2). Pi/2 is subtracted in pieces short enough that their multiples are
// exact, up to this limit.
template <class V>
constexpr Lane<V> kLargestAngle = by_precision<V>(0x1p13, 0x1p20);

template <class V>
GRAPHOPT_INLINE V sine(V x, int quarter_turns) {
  const V rounded = fma(x, all<V>(0x1.45f306dc9c883p-1), all<V>(kRounder<V>));
  const V turns = kRounder<V> - rounded;
  V r = fma(turns, all<V>(by_precision<V>(0x1.92p0, 0x1.921fb544p0)), x);
  r = fma(turns, all<V>(by_precision<V>(0x1.fb4p-12, 0x1.0b4611a6p-34)), r);
  r = fma(turns, all<V>(by_precision<V>(0x1.444p-24, 0x1.3198a2ep-69)), r);
  r = fma(turns, all<V>(by_precision<V>(0x1.68c234p-39, 0x1.b839a252049c1p-104)), r);
  constexpr int kTerms = kIsSingle<V> ? 4 : 8;
  const V odd = fma(r * r * r, series<sin_term, 1, kTerms>(r * r), r);
  const V even = series<cos_term, 0, kTerms + 1>(r * r);
  const auto quadrant = bits_as<BitsOf<V>>(rounded) + quarter_turns;
  const V value = (quadrant & 1) == 0 ? odd : even;
  return (quadrant & 2) == 0 ? value : -value;
}

GRAPHOPT_FROM_LIBM(libm_sin, sin, a)
GRAPHOPT_FROM_LIBM(libm_cos, cos, a)

template <class V>
GRAPHOPT_INLINE V sin(V x) {
  const V value = x == 0 ? x : sine(x, 0);
  const auto is_large = mask(abs(x) > kLargestAngle<V>);
  return any(is_large) ? select(is_large, libm_sin(x), value) : value;
}

template <class V>
GRAPHOPT_INLINE V cos(V x) {
  const auto is_large = mask(abs(x) > kLargestAngle<V>);
  return any(is_large) ? select(is_large, libm_cos(x), sine(x, 1)) : sine(x, 1);
}

GRAPHOPT_FROM_LIBM(tan, tan, a)
GRAPHOPT_FROM_LIBM(asin, asin, a)
GRAPHOPT_FROM_LIBM(acos, acos, a)
GRAPHOPT_FROM_LIBM(atan, atan, a)
GRAPHOPT_FROM_LIBM(atan2, atan2, a, b)
GRAPHOPT_FROM_LIBM(sinh, sinh, a)
GRAPHOPT_FROM_LIBM(cosh, cosh, a)
GRAPHOPT_FROM_LIBM(asinh, asinh, a)
GRAPHOPT_FROM_LIBM(acosh, acosh, a)
GRAPHOPT_FROM_LIBM(atanh, atanh, a)
GRAPHOPT_FROM_LIBM(erfc, erfc, a)

}  // namespace graphopt::generated
