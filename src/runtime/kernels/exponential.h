#pragma once

#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {  // each instruction set needs its own copy

using Bits = Vector<uint32_t>;

template <typename T>
inline constexpr T infinity = static_cast<T>(__builtin_inf());

// Within about an ulp, for x < 88. Results too small to be normal numbers are zero.
[[gnu::always_inline]] inline Vector<float> exponential(Vector<float> x) {
  constexpr float lowest = -87.3F;
  constexpr float log2_e = 1.44269504F;
  constexpr float ln2_high = 0.693359375F;
  constexpr float ln2_low = -2.12194440e-4F;
  // Adding this rounds to an integer n, and leaves the exponent field of 2^n in the low bits.
  constexpr float rounder = 0x1.8p23F + 127;

  // A minimax fit of e^r, after its highest coefficient.
  constexpr float fit[] = {0.00836664438F, 0.0416662805F, 0.16666542F, 0.5F, 1, 1};

#ifndef __AVX512F__
  const auto vanishes = x < lowest;
  x = vanishes ? Vector<float>{} : x;
#endif
  const Vector<float> rounded = (x * log2_e) + rounder;
  const Vector<float> n = rounded - rounder;
  const Vector<float> r = x - (n * ln2_high) - (n * ln2_low);
  Vector<float> series = broadcast(0.00139465544F);
  GRAPHOPT_UNROLL
  for (const float coefficient : fit) series = (series * r) + coefficient;
#ifdef __AVX512F__
  // A lane that is masked off costs no underflow.
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(lowest), _CMP_NLT_UQ), series, n);
#else
  return vanishes ? Vector<float>{} : series * Vector<float>(Bits(rounded) << 23);
#endif
}

inline Vector<double> exponential(Vector<double> x) {
  for (int lane = 0; lane < lanes<double>; ++lane) x[lane] = __builtin_exp(x[lane]);
  return x;
}

}  // namespace
}  // namespace graphopt::runtime
