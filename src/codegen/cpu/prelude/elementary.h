// Elementary functions. The common ones are vectorized in single precision, within 3 ulp; the rest
// come from the C library. The polynomials are minimax fits, unless written as a series.
#pragma once

#include "codegen/cpu/prelude/arithmetic.h"

namespace graphopt::generated {

namespace single {

// Kernels are compiled without contraction, so that an expression gives the same bits wherever it
// is fused. Only these functions ask for it.
template <class V>
GRAPHOPT_INLINE V fma(V a, V b, V c) {
#ifdef GRAPHOPT_AVX512
  if constexpr (sizeof(V) == 64) return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#endif
#ifdef __FMA__
  if constexpr (sizeof(V) == 32) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (sizeof(V) == 4) return __builtin_fmaf(a, b, c);
#endif
  return (a * b) + c;
}

// The coefficients start with the highest power's.
template <class V, class... Rest>
GRAPHOPT_INLINE V polynomial(V x, f32 first, Rest... rest) {
  V sum = all<V>(first);
  ((sum = fma(sum, x, all<V>(rest))), ...);
  return sum;
}

constexpr f32 kLn2High = 0x1.63p-1F;
constexpr f32 kLn2Low = -0x1.bd0106p-13F;
// Adding this leaves the nearest integer in the low bits.
constexpr f32 kRounder = 0x1.8p23F;

// e^x is 2^power * (1 + excess).
template <class V>
struct Exponential {
  V power;
  V excess;
};

template <class V>
GRAPHOPT_INLINE Exponential<V> split_exponential(V x) {
  const V power = fma(x, all<V>(0x1.715476p0F), all<V>(kRounder)) - kRounder;
  const V r = fma(power, all<V>(-kLn2Low), fma(power, all<V>(-kLn2High), x));
  return {power,
          fma(r * r,
              polynomial(r, 0.00139465544F, 0.00836664438F, 0.0416662805F, 0.16666542F, 0.5F), r)};
}

// x * 2^power, in two steps, so that the result may be subnormal or infinite.
template <class V>
GRAPHOPT_INLINE V scale(V x, V power) {
#ifdef GRAPHOPT_AVX512
  if constexpr (sizeof(V) == 64) return __builtin_ia32_scalefps512_mask(x, power, x, -1, 4);
#endif
  const auto whole = bits_as<Like<i32, V>>(power + kRounder) - bits_as<i32>(kRounder);
  const auto half = whole >> 1;
  return x * bits_as<V>((half + 127) << 23) * bits_as<V>((whole - half + 127) << 23);
}

// NaN passes through.
template <class V>
GRAPHOPT_INLINE V clamp(V x, f32 low, f32 high) {
  const V raised = all<V>(low) > x ? all<V>(low) : x;
  return all<V>(high) < raised ? all<V>(high) : raised;
}

template <class V>
GRAPHOPT_INLINE V exp(V x) {
  // Zero is chosen, not computed: on some CPUs each underflow costs a hundred cycles.
  const auto vanishes = x < -104.0F;
  const auto [power, excess] =
      split_exponential(vanishes ? V{} : (all<V>(89) < x ? all<V>(89) : x));
  return vanishes ? V{} : scale(excess + 1, power);
}

template <class V>
GRAPHOPT_INLINE V expm1(V x) {
  const auto [power, excess] = split_exponential(clamp(x, -20, 89));
  const V half = scale(all<V>(0.5F), power);
  return abs(x) < 0x1p-25F ? x : fma(half, excess, half - 0.5F) * 2;
}

template <class V>
GRAPHOPT_INLINE V tanh(V x) {
  const V size = abs(x);
  const auto [power, excess] = split_exponential(2 * (all<V>(10) < size ? all<V>(10) : size));
  const V whole = scale(all<V>(1), power);
  const V rise = fma(whole, excess, whole - 1);
  return copysign(rise / (rise + 2), x);
}

template <class V>
GRAPHOPT_INLINE V log(V x) {
  constexpr i32 kSqrtHalfBits = 0x3f3504f3;
  const auto is_subnormal = x < 0x1p-126F;
  const auto bits = bits_as<Like<i32, V>>(is_subnormal ? x * 0x1p23F : x) - kSqrtHalfBits;
  const V power = convert<f32>(bits >> 23) - (is_subnormal ? all<V>(23) : V{});
  // log(1 + f) is 2 atanh(s), and 2 s is f - f s.
  const V f = bits_as<V>((bits & 0x7fffff) + kSqrtHalfBits) - 1;
  const V s = f / (f + 2);
  const V tail = fma(s * s, polynomial(s * s, 0.298721522F, 0.399775267F, 0.666667759F), -f);
  const V result = fma(power, all<V>(kLn2High), fma(s, tail, power * kLn2Low) + f);
  const V special = x == 0 ? all<V>(-__builtin_inff()) : (x < 0 ? all<V>(__builtin_nanf("")) : x);
  return x > 0 && x < __builtin_inff() ? result : special;
}

// The second term restores what rounding 1 + x lost.
template <class V>
GRAPHOPT_INLINE V log1p(V x) {
  const V sum = x + 1;
  const V lost = sum > 0 && sum < 0x1p25F ? (x - (sum - 1)) / sum : V{};
  return sum == 1 ? x : log(sum) + lost;
}

template <class V>
GRAPHOPT_INLINE V erf(V x) {
  const V size = all<V>(4) < abs(x) ? all<V>(4) : abs(x);
  const V near = fma(size,
                     polynomial(size * size, 7.88912294e-05F, -0.000802084222F, 0.00518953567F,
                                -0.0268544443F, 0.112836003F, -0.37612626F, 0.128379166F),
                     size);
  const auto [power, excess] =
      split_exponential(polynomial(size, 0.00018557407F, -0.00293960795F, 0.0218053199F,
                                   -0.103037372F, -0.638225675F, -1.12704003F, -0.000353718759F));
  return copysign(size < 1 ? near : 1 - scale(excess + 1, power), x);
}

// sin(x + quarter_turns * pi/2). Pi/2 is subtracted in pieces of 11 bits, whose multiples are exact
// up to this limit.
constexpr f32 kLargestAngle = 8192;
template <class V>
GRAPHOPT_INLINE V sine(V x, i32 quarter_turns) {
  const V rounded = fma(x, all<V>(0x1.45f306p-1F), all<V>(kRounder));
  const V turns = kRounder - rounded;
  V r = fma(turns, all<V>(0x1.92p0F), x);
  r = fma(turns, all<V>(0x1.fb4p-12F), r);
  r = fma(turns, all<V>(0x1.444p-24F), r);
  r = fma(turns, all<V>(0x1.68c234p-39F), r);
  const V z = r * r;
  const V odd = fma(r * z, polynomial(z, 1.0F / 362880, -1.0F / 5040, 1.0F / 120, -1.0F / 6), r);
  const V even = polynomial(z, -1.0F / 3628800, 1.0F / 40320, -1.0F / 720, 1.0F / 24, -0.5F, 1.0F);
  const auto quadrant = bits_as<Like<i32, V>>(rounded) + quarter_turns;
  const V value = (quadrant & 1) == 0 ? odd : even;
  return (quadrant & 2) == 0 ? value : -value;
}

GRAPHOPT_FROM_LIBM(libm_sin, sin, a)
GRAPHOPT_FROM_LIBM(libm_cos, cos, a)

template <class V>
GRAPHOPT_INLINE V sin(V x) {
  const V value = x == 0 ? x : sine(x, 0);
  const auto is_large = mask(abs(x) > kLargestAngle);
  return any(is_large) ? select(is_large, libm_sin(x), value) : value;
}

template <class V>
GRAPHOPT_INLINE V cos(V x) {
  const auto is_large = mask(abs(x) > kLargestAngle);
  return any(is_large) ? select(is_large, libm_cos(x), sine(x, 1)) : sine(x, 1);
}

}  // namespace single

#define GRAPHOPT_VECTORIZED(name)          \
  GRAPHOPT_FROM_LIBM(libm_##name, name, a) \
  template <class V>                       \
  GRAPHOPT_INLINE V name(V x) {            \
    if constexpr (sizeof(Lane<V>) == 4) {  \
      return single::name(x);              \
    } else {                               \
      return libm_##name(x);               \
    }                                      \
  }

GRAPHOPT_VECTORIZED(exp)
GRAPHOPT_VECTORIZED(expm1)
GRAPHOPT_VECTORIZED(log)
GRAPHOPT_VECTORIZED(log1p)
GRAPHOPT_VECTORIZED(tanh)
GRAPHOPT_VECTORIZED(erf)
GRAPHOPT_VECTORIZED(sin)
GRAPHOPT_VECTORIZED(cos)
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
