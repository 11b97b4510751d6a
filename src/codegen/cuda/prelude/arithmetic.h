// The primitives of loops/expr.h for one thread of a GPU, with eager's results at the edges.
#pragma once

#include "codegen/prelude/integers.h"
#include "runtime/cuda/launch.h"
#include "support/float8.h"

namespace graphopt::generated {

template <class T>
constexpr bool kIsFloat = sizeof(T) >= 4 && static_cast<T>(0.5) > 0;

// Integers wrap around, which only unsigned ones are sure to do.
template <class T>
GRAPHOPT_DEVICE auto wrapping(T value) {
  if constexpr (kIsFloat<T>) {
    return value;
  } else if constexpr (sizeof(T) == 8) {
    return static_cast<u64>(value);
  } else {
    return static_cast<u32>(value);
  }
}

template <class To, class From>
GRAPHOPT_DEVICE To convert(From value) {
  if constexpr (kIsFloat<From> && sizeof(To) < 4) return static_cast<To>(static_cast<i64>(value));
  return static_cast<To>(value);
}

GRAPHOPT_DEVICE f32 from_f8e4m3(u8 bits) { return Float8<3>::decode<f32>(u32{bits}); }
GRAPHOPT_DEVICE f32 from_f8e5m2(u8 bits) { return Float8<2>::decode<f32>(u32{bits}); }
GRAPHOPT_DEVICE u8 to_f8e4m3(f32 value) { return static_cast<u8>(Float8<3>::encode<u32>(value)); }
GRAPHOPT_DEVICE u8 to_f8e5m2(f32 value) { return static_cast<u8>(Float8<2>::encode<u32>(value)); }

// NOLINTBEGIN(bugprone-macro-parentheses, misc-redundant-expression)
#define GRAPHOPT_BINARY(Result, name, value) \
  template <class T>                         \
  GRAPHOPT_DEVICE Result name(T a, T b) {    \
    return static_cast<Result>(value);       \
  }
GRAPHOPT_BINARY(T, add, wrapping(a) + wrapping(b))
GRAPHOPT_BINARY(T, subtract, wrapping(a) - wrapping(b))
GRAPHOPT_BINARY(T, multiply, wrapping(a) * wrapping(b))
GRAPHOPT_BINARY(T, divide, a / b)
GRAPHOPT_BINARY(T, bit_and, a& b)
GRAPHOPT_BINARY(T, bit_or, a | b)
GRAPHOPT_BINARY(T, bit_xor, a ^ b)
GRAPHOPT_BINARY(bool, equal, a == b)
GRAPHOPT_BINARY(bool, not_equal, a != b)
GRAPHOPT_BINARY(bool, less, a < b)
GRAPHOPT_BINARY(bool, less_equal, a <= b)
// NaN wins.
GRAPHOPT_BINARY(T, max, b != b || b > a ? b : a)
GRAPHOPT_BINARY(T, min, b != b || b < a ? b : a)
GRAPHOPT_BINARY(T, shift_left, static_cast<u64>(b) < 8 * sizeof(T) ? wrapping(a) << b : 0)
GRAPHOPT_BINARY(T, shift_right, static_cast<u64>(b) < 8 * sizeof(T) ? a >> b : -(a < 0))
// It never traps: a zero divisor is reported by a check.
GRAPHOPT_BINARY(T, trunc_divide, b == 0 || i64{b} == -1 ? multiply(a, b) : a / b)

#define GRAPHOPT_MATH(name, function)                   \
  template <class... T>                                 \
  GRAPHOPT_DEVICE auto name(T... operands) {            \
    if constexpr (((sizeof(T) == 4) && ...)) {          \
      return ::function##f(operands...);                \
    } else {                                            \
      return ::function(static_cast<f64>(operands)...); \
    }                                                   \
  }
// NOLINTEND(bugprone-macro-parentheses, misc-redundant-expression)
GRAPHOPT_MATH(copysign, copysign)
GRAPHOPT_MATH(floor, floor)
GRAPHOPT_MATH(ceil, ceil)
GRAPHOPT_MATH(trunc, trunc)
GRAPHOPT_MATH(round, rint)
GRAPHOPT_MATH(sqrt, sqrt)
GRAPHOPT_MATH(exp, exp)
GRAPHOPT_MATH(expm1, expm1)
GRAPHOPT_MATH(log, log)
GRAPHOPT_MATH(log1p, log1p)
GRAPHOPT_MATH(tanh, tanh)
GRAPHOPT_MATH(erf, erf)
GRAPHOPT_MATH(erfc, erfc)
GRAPHOPT_MATH(sin, sin)
GRAPHOPT_MATH(cos, cos)
GRAPHOPT_MATH(tan, tan)
GRAPHOPT_MATH(asin, asin)
GRAPHOPT_MATH(acos, acos)
GRAPHOPT_MATH(atan, atan)
GRAPHOPT_MATH(atan2, atan2)
GRAPHOPT_MATH(sinh, sinh)
GRAPHOPT_MATH(cosh, cosh)
GRAPHOPT_MATH(asinh, asinh)
GRAPHOPT_MATH(acosh, acosh)
GRAPHOPT_MATH(atanh, atanh)
GRAPHOPT_MATH(real_abs, fabs)
GRAPHOPT_MATH(real_pow, pow)
GRAPHOPT_MATH(real_fmod, fmod)

template <class T>
GRAPHOPT_DEVICE T select(bool condition, T if_true, T if_false) {
  return condition ? if_true : if_false;
}

template <class T>
GRAPHOPT_DEVICE T negate(T x) {
  return static_cast<T>(-wrapping(x));
}

GRAPHOPT_DEVICE bool bit_not(bool x) { return !x; }
template <class T>
GRAPHOPT_DEVICE T bit_not(T x) {
  return static_cast<T>(~x);
}

template <class T>
GRAPHOPT_DEVICE T abs(T x) {
  if constexpr (kIsFloat<T>) return real_abs(x);
  return x < 0 ? negate(x) : x;
}

template <class T>
GRAPHOPT_DEVICE T fmod(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return real_fmod(a, b);
  } else {
    return subtract(a, multiply(trunc_divide(a, b), b));
  }
}

template <class T>
GRAPHOPT_DEVICE bool has_other_sign(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class T>
GRAPHOPT_DEVICE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return has_other_sign(rest, b) ? add(rest, b) : rest;
}

template <class T>
GRAPHOPT_DEVICE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  const T overshoot = has_other_sign(rest, b) ? 1 : 0;
  if constexpr (kIsFloat<T>) {
    if (b == 0) return a / b;
    // Dividing the exact multiple keeps a == b*(a // b) + a % b, where floor(a / b) would not.
    const T whole = ((a - rest) / b) - overshoot;
    if (whole == 0) return copysign(T{0}, a / b);
    return whole - floor(whole) > T{0.5} ? floor(whole) + 1 : floor(whole);
  } else {
    return subtract(trunc_divide(a, b), overshoot);
  }
}

template <class T>
GRAPHOPT_DEVICE T pow(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return real_pow(base, exponent);
  } else {
    T power = exponent < 0 && abs(base) != 1 ? 0 : 1;
    for (auto bits = wrapping(exponent); bits != 0; bits /= 2, base = multiply(base, base))
      power = bits % 2 == 1 ? multiply(power, base) : power;
    return power;
  }
}

}  // namespace graphopt::generated
