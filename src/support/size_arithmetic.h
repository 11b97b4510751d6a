// Integer arithmetic on sizes and indices, shared by the compiler, the runtime and generated code,
// so that all three agree. Generated source embeds this file, so it includes nothing.
#pragma once

#ifdef __CUDACC__
#define GRAPHOPT_INLINE __host__ __device__ __forceinline__
#else
#define GRAPHOPT_INLINE [[gnu::always_inline]] inline
#endif

namespace graphopt {

using i64 = __INT64_TYPE__;

// Python's a // b, except that it gives 0 for b == 0. It must never trap, because a kernel also
// computes the indices of elements that it then does not touch.
template <class A, class B>
GRAPHOPT_INLINE auto floor_quotient(A a, B b) {
  if (b == 0 || b == -1) return a * b;
  return (a / b) - static_cast<int>(a % b != 0 && (a < 0) != (b < 0));
}

// For count >= 0 and divisor > 0.
constexpr i64 ceil_div(i64 count, i64 divisor) { return (count + divisor - 1) / divisor; }
constexpr i64 round_up(i64 count, i64 multiple) { return ceil_div(count, multiple) * multiple; }

// Arithmetic that remembers whether any result left 64 bits.
struct Checked {
  bool overflowed = false;

  i64 add(i64 a, i64 b) {
    overflowed |= __builtin_add_overflow(a, b, &a);
    return a;
  }

  i64 subtract(i64 a, i64 b) {
    overflowed |= __builtin_sub_overflow(a, b, &a);
    return a;
  }

  i64 multiply(i64 a, i64 b) {
    overflowed |= __builtin_mul_overflow(a, b, &a);
    return a;
  }

  i64 divide(i64 a, i64 b) { return b == -1 ? multiply(a, b) : floor_quotient(a, b); }

  // An infinity or a NaN gives 0 and no overflow, as a zero divisor does in floor_quotient: a size
  // that comes from the data may stand at 0 until forward has read it.
  i64 integer(double whole) {
    if (__builtin_fabs(whole) < 0x1p63) return static_cast<i64>(whole);
    overflowed |= __builtin_isfinite(whole) != 0;
    return 0;
  }
};

}  // namespace graphopt
