// The arithmetic of sizes and indices in generated code, on 32 or 64 bits.
#pragma once

#include "runtime/kernel_call.h"

#ifdef __CUDACC__
#define GRAPHOPT_INLINE __host__ __device__ __forceinline__
#else
#define GRAPHOPT_INLINE [[gnu::always_inline]] inline
#endif

namespace graphopt::generated {

// For a >= 0 and b > 0.
template <class A, class B>
GRAPHOPT_INLINE auto quotient(A a, B b) {
  if constexpr (sizeof(decltype(a + b)) == sizeof(i32)) {
    return static_cast<i32>(static_cast<u32>(a) / static_cast<u32>(b));
  } else {
    return static_cast<i64>(static_cast<u64>(a) / static_cast<u64>(b));
  }
}

// Never traps: indices are also computed for elements that are then not touched.
template <class A, class B>
GRAPHOPT_INLINE auto floor_quotient(A a, B b) {
  if (b == 0 || b == -1) return a * b;
  return (a / b) - static_cast<int>(a % b != 0 && (a < 0) != (b < 0));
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
