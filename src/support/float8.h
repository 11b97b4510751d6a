// Conversions between the bits of an f32 and of a float8, for a lane or a vector of them.
// Generated source embeds this file.
#pragma once

#include "support/size_arithmetic.h"

namespace graphopt {

// With M bits of mantissa. E4M3 has no infinity, and E5M2 has.
template <int M>
struct Float8 {
  static constexpr unsigned kBias = M == 3 ? 7 : 15;
  static constexpr unsigned kDropped = 23 - M;
  static constexpr unsigned kRebias = (127 - kBias) << 23;
  static constexpr unsigned kLeastNormal = kRebias + (1U << 23);
  static constexpr unsigned kOverflow = M == 3 ? 0x7e : 0x7c;
  static constexpr unsigned kInfinity = 0x7f800000;

  // To the nearest, and at a tie to the even one.
  template <class U, class F>
  GRAPHOPT_INLINE static U encode(F value) {
    const U bits = __builtin_bit_cast(U, value);
    const U size = bits & 0x7fffffffU;
    // Adding a number whose last place is the least subnormal does the rounding.
    constexpr unsigned kRounder = kLeastNormal + (kDropped << 23);
    const F sum = __builtin_bit_cast(F, size) + __builtin_bit_cast(float, kRounder);
    const U subnormal = __builtin_bit_cast(U, sum) - kRounder;
    const U normal =
        (size - kRebias + ((1U << (kDropped - 1)) - 1) + ((size >> kDropped) & 1U)) >> kDropped;
    const U code = size < kLeastNormal ? subnormal : normal < kOverflow ? normal : U{} + kOverflow;
    return (size > kInfinity ? U{} + 0x7fU : code) | ((bits >> 24) & 0x80U);
  }

  template <class F, class U>
  GRAPHOPT_INLINE static F decode(U code) {
    const U size = code & 0x7fU;
    const U normal = (size << kDropped) + kRebias;
    const F tiny =
        __builtin_bit_cast(F, normal + (1U << 23)) - __builtin_bit_cast(float, kLeastNormal);
    U bits = size < (1U << M) ? __builtin_bit_cast(U, tiny) : normal;
    if constexpr (M == 2) bits = size == kOverflow ? U{} + kInfinity : bits;
    bits = size > kOverflow ? U{} + (kInfinity | 0x400000U) : bits;
    return __builtin_bit_cast(F, bits | ((code & 0x80U) << 24));
  }
};

}  // namespace graphopt
