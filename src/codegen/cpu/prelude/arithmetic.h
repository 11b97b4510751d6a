// The primitives of loops/expr.h that are exact, with eager's results at the edges.
#pragma once

#include "codegen/cpu/prelude/vectors.h"

namespace graphopt::generated {

template <class V>
constexpr bool kIsSingle = sizeof(Lane<V>) == 4;

// Integers as wide as the lanes of V.
template <class V>
using BitsOf = Like<Lane<decltype(Vec<Lane<V>, 2>{} < 0)>, V>;

// Defines `name` one lane at a time, by the C library's function.
#define GRAPHOPT_FROM_LIBM(name, function, ...)                          \
  template <class V>                                                     \
  GRAPHOPT_INLINE V name(V first, V second = V{}) {                      \
    return lanewise(first, second, [](auto a, [[maybe_unused]] auto b) { \
      if constexpr (sizeof(a) == 4) {                                    \
        return __builtin_##function##f(__VA_ARGS__);                     \
      } else {                                                           \
        return __builtin_##function(__VA_ARGS__);                        \
      }                                                                  \
    });                                                                  \
  }

GRAPHOPT_FROM_LIBM(libm_sqrt, sqrt, a)
GRAPHOPT_FROM_LIBM(libm_pow, pow, a, b)
GRAPHOPT_FROM_LIBM(libm_fmod, fmod, a, b)

template <class V>
GRAPHOPT_INLINE V add(V a, V b) {
  return a + b;
}
template <class V>
GRAPHOPT_INLINE V multiply(V a, V b) {
  return a * b;
}

// NaN wins. The test for it does not depend on `a`, which in a reduction is the running result.
template <class V>
GRAPHOPT_INLINE V max(V a, V b) {
  return b != b ? b : (b > a ? b : a);  // NOLINT(misc-redundant-expression)
}
template <class V>
GRAPHOPT_INLINE V min(V a, V b) {
  return b != b ? b : (b < a ? b : a);  // NOLINT(misc-redundant-expression)
}

template <class V>
GRAPHOPT_INLINE V copysign(V magnitude, V sign) {
  using Bits = BitsOf<V>;
  const auto sign_bit = bits_as<Bits>(all<V>(-0.0));
  return bits_as<V>((bits_as<Bits>(magnitude) & ~sign_bit) | (bits_as<Bits>(sign) & sign_bit));
}

template <class V>
GRAPHOPT_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) {
    return copysign(x, V{});
  } else {
    return x < 0 ? -x : x;
  }
}

template <class V>
GRAPHOPT_INLINE V sqrt(V x) {
#ifdef GRAPHOPT_AVX512
  if constexpr (sizeof(V) == 64 && kIsSingle<V>) return __builtin_ia32_sqrtps512_mask(x, x, -1, 4);
  if constexpr (sizeof(V) == 64 && !kIsSingle<V>) return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && kIsSingle<V>) return __builtin_ia32_sqrtps256(x);
  if constexpr (sizeof(V) == 32 && !kIsSingle<V>) return __builtin_ia32_sqrtpd256(x);
#endif
  return libm_sqrt(x);
}

// Adding 2^23, or 2^52, leaves no room for a fraction, and so rounds to the nearest even integer.
template <class V>
GRAPHOPT_INLINE V round(V x) {
  constexpr Lane<V> kWhole = kIsSingle<V> ? 0x1p23 : 0x1p52;
  return abs(x) < kWhole ? copysign((abs(x) + kWhole) - kWhole, x) : x;
}
template <class V>
GRAPHOPT_INLINE V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}
template <class V>
GRAPHOPT_INLINE V ceil(V x) {
  return -floor(-x);
}
template <class V>
GRAPHOPT_INLINE V trunc(V x) {
  return copysign(floor(abs(x)), x);
}

template <class V>
GRAPHOPT_INLINE V shift_left(V a, V b) {
  constexpr Lane<V> kLast = 8 * sizeof(Lane<V>) - 1;
  return (b & kLast) == b ? V(a << (b & kLast)) : V{};
}
template <class V>
GRAPHOPT_INLINE V shift_right(V a, V b) {
  constexpr Lane<V> kLast = 8 * sizeof(Lane<V>) - 1;
  return (b & kLast) == b ? V(a >> (b & kLast)) : V(a >> kLast >> 1);
}

// Integer division never traps here: a zero divisor is reported by a check, or is in an idle lane.
template <class V>
GRAPHOPT_INLINE V trunc_divide(V a, V b) {
  return lanewise(a, b, [](i64 x, i64 y) { return y == 0 || y == -1 ? x * y : x / y; });
}

template <class V>
GRAPHOPT_INLINE V fmod(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return libm_fmod(a, b);
  } else {
    return a - trunc_divide(a, b) * b;
  }
}

template <class V>
GRAPHOPT_INLINE V remainder(V a, V b) {
  const V rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? V(rest + b) : rest;
}

template <class V>
GRAPHOPT_INLINE V floor_divide(V a, V b) {
  if constexpr (kIsFloat<V>) {
    // Dividing the exact multiple keeps a == b*(a // b) + a % b, where floor(a / b) would not.
    const V rest = fmod(a, b);
    const V multiple = (a - rest) / b;
    const V whole = rest != 0 && (rest < 0) != (b < 0) ? multiple - 1 : multiple;
    const V below = floor(whole);
    const V nearest = whole - below > Lane<V>{0.5} ? below + 1 : below;
    return b == 0 ? a / b : (whole == 0 ? copysign(V{}, a / b) : nearest);
  } else {
    return lanewise(a, b, [](i64 x, i64 y) { return floor_quotient(x, y); });
  }
}

template <class V>
GRAPHOPT_INLINE V integer_pow(V a, V b) {
  return lanewise(a, b, [](i64 base, i64 exponent) {
    if (exponent < 0 && base != 1 && base != -1) return i64{0};
    i64 result = 1;
    for (auto bits = static_cast<u64>(exponent); bits != 0; bits >>= 1, base *= base) {
      if ((bits & 1) != 0) result *= base;
    }
    return result;
  });
}

}  // namespace graphopt::generated
