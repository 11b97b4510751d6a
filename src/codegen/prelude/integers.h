// What generated code needs for its 32-bit and 64-bit indices, beside support/size_arithmetic.h.
#pragma once

#include "runtime/kernel_call.h"
#include "support/size_arithmetic.h"

namespace graphopt::generated {

// For a >= 0 and b > 0, where unsigned division gives the floor with fewer instructions.
template <class A, class B>
GRAPHOPT_INLINE auto quotient(A a, B b) {
  if constexpr (sizeof(decltype(a + b)) == sizeof(i32)) {
    return static_cast<i32>(static_cast<u32>(a) / static_cast<u32>(b));
  } else {
    return static_cast<i64>(static_cast<u64>(a) / static_cast<u64>(b));
  }
}

template <class A, class B>
GRAPHOPT_INLINE auto lesser(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
GRAPHOPT_INLINE auto greater(A a, B b) {
  return a < b ? b : a;
}

}  // namespace graphopt::generated
