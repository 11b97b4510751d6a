// The arithmetic of a plan's sizes, which remembers whether any result left 64 bits.
#pragma once

#include "codegen/prelude/integers.h"

namespace graphopt::generated {

struct Checked {
  bool overflowed = false;

  i64 add(i64 a, i64 b) {
    overflowed |= __builtin_add_overflow(a, b, &a);
    return a;
  }

  i64 multiply(i64 a, i64 b) {
    overflowed |= __builtin_mul_overflow(a, b, &a);
    return a;
  }

  i64 divide(i64 a, i64 b) { return b == -1 ? multiply(a, b) : floor_quotient(a, b); }

  // What is not finite comes from dividing by 0, as a size that the data has yet to give may be.
  // It is then 0, as in floor_quotient.
  i64 integer(double whole) {
    if (__builtin_fabs(whole) < 0x1p63) return static_cast<i64>(whole);
    overflowed |= __builtin_isfinite(whole) != 0;
    return 0;
  }
};

}  // namespace graphopt::generated
