// Loads and stores of a vector's worth of narrow elements. Narrowing rounds to nearest, ties to
// even.
#pragma once

#include "runtime/kernels/narrow.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {  // each instruction set needs its own copy

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Integers = Vector<int32_t>;
using Halves = VectorOf<uint16_t, lanes<float>>::Type;
using Bytes = VectorOf<uint8_t, lanes<float>>::Type;

// Touches only the first `count` bytes. The rest of the vector is zero.
template <typename V>
[[gnu::always_inline]] inline V load_bytes(const char* from, int64_t count = sizeof(V)) {
  V vector{};
  if (count >= int64_t{sizeof(V)}) {
    __builtin_memcpy(&vector, from, sizeof vector);
    return vector;
  }
#ifdef __AVX512BW__
  const uint64_t mask = (uint64_t{1} << count) - 1;
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, from));
  if constexpr (sizeof(V) == 16) return V(_mm_maskz_loadu_epi8(mask, from));
#endif
  V some{};
  __builtin_memcpy(&some, from, count);
  return some;
}

template <typename V>
[[gnu::always_inline]] inline void store_bytes(char* to, V vector, int64_t count = sizeof(V)) {
  if (count >= int64_t{sizeof(V)}) {
    __builtin_memcpy(to, &vector, sizeof vector);
    return;
  }
#ifdef __AVX512BW__
  const uint64_t mask = (uint64_t{1} << count) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(vector));
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, __m256i(vector));
#endif
  const V some = vector;
  __builtin_memcpy(to, &some, count);
}

// g++ would extend each half of a wide vector apart.
#if defined(__AVX512F__)
inline constexpr __mmask16 all_lanes = 0xffff;
inline Words extend(Halves x) { return Words(_mm512_maskz_cvtepu16_epi32(all_lanes, __m256i(x))); }
inline Words extend(Bytes x) { return Words(_mm512_maskz_cvtepu8_epi32(all_lanes, __m128i(x))); }
inline Floats widen_f16(Halves x) { return _mm512_maskz_cvtph_ps(all_lanes, __m256i(x)); }
inline Halves narrow_f16(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(all_lanes, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
inline Words extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
inline Words extend(Bytes x) { return __builtin_convertvector(x, Words); }
inline Floats widen_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
inline Halves narrow_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
using Float16s = VectorOf<_Float16, lanes<float>>::Type;
inline Words extend(Halves x) { return __builtin_convertvector(x, Words); }
inline Words extend(Bytes x) { return __builtin_convertvector(x, Words); }
inline Floats widen_f16(Halves x) { return __builtin_convertvector(Float16s(x), Floats); }
inline Halves narrow_f16(Floats x) { return Halves(__builtin_convertvector(x, Float16s)); }
#endif

inline Floats widen_bf16(Halves x) { return Floats(extend(x) << 16); }

inline Halves narrow_bf16(Floats x) {
#ifdef __AVX512BF16__
  return Halves(
      _mm512_cvtneps_pbh(x));  // Like the instruction that multiplies, it drops denormals.
#else
  constexpr uint32_t nan = 0x7fc0;
  const auto bits = Words(x);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const auto is_nan = (bits & 0x7fff'ffff) > 0x7f80'0000;
  return __builtin_convertvector(is_nan ? broadcast(nan) : rounded, Halves);
#endif
}

// For the three float types. A `count` below a vector's lanes leaves the rest out.
template <Element Type>
[[gnu::always_inline]] inline Floats load_as_floats(const char* from,
                                                    int64_t count = lanes<float>) {
  if constexpr (Type == Element::F32) return load_bytes<Floats>(from, 4 * count);
  const auto halves = load_bytes<Halves>(from, 2 * count);
  return Type == Element::Bf16 ? widen_bf16(halves) : widen_f16(halves);
}

template <Element Type>
[[gnu::always_inline]] inline void store_floats_as(char* to, Floats x,
                                                   int64_t count = lanes<float>) {
  if constexpr (Type == Element::F32) return store_bytes(to, x, 4 * count);
  store_bytes(to, Type == Element::Bf16 ? narrow_bf16(x) : narrow_f16(x), 2 * count);
}

// Calls body.operator()<type>(), for a float type.
template <typename Body>
[[gnu::always_inline]] inline void with_float_type(Element type, const Body& body) {
  if (type == Element::Bf16) return body.template operator()<Element::Bf16>();
  if (type == Element::F16) return body.template operator()<Element::F16>();
  body.template operator()<Element::F32>();
}

// Calls body(first, count) for each piece of `length`. All but the last have the constant `Step`.
template <int64_t Step, typename Body>
[[gnu::always_inline, gnu::flatten]] inline void in_steps(int64_t length, const Body& body) {
  int64_t at = 0;
  for (; at + Step <= length; at += Step) body(at, Step);
  if (at < length) body(at, length - at);
}

}  // namespace
}  // namespace graphopt::runtime
