// The arithmetic of sizes and indices in generated code.
#pragma once

#include "runtime/kernel_call.h"

#define GRAPHOPT_INLINE [[gnu::always_inline]] inline

namespace graphopt::generated {

using namespace runtime;

// For a >= 0 and b > 0.
GRAPHOPT_INLINE i64 quotient(i64 a, i64 b) {
  return static_cast<i64>(static_cast<u64>(a) / static_cast<u64>(b));
}

// Never traps: indices are also computed for elements that are then not touched.
GRAPHOPT_INLINE i64 floor_quotient(i64 a, i64 b) {
  if (b == 0 || b == -1) return a * b;
  return (a / b) - static_cast<i64>(a % b != 0 && (a < 0) != (b < 0));
}

GRAPHOPT_INLINE i64 lesser(i64 a, i64 b) { return a < b ? a : b; }
GRAPHOPT_INLINE i64 greater(i64 a, i64 b) { return a < b ? b : a; }

}  // namespace graphopt::generated
