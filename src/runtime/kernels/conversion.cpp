// Conversions between floating-point types. Narrowing rounds to nearest, ties to even.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Halves = VectorOf<uint16_t, lanes<float>>::Type;

Floats widen_bf16(Halves x) { return Floats(__builtin_convertvector(x, Words) << 16); }

Halves narrow_bf16(Floats x) {
  constexpr uint32_t nan = 0x7fc0;
  const auto bits = Words(x);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const auto is_nan = (bits & 0x7fff'ffff) > 0x7f80'0000;
  return __builtin_convertvector(is_nan ? broadcast(nan) : rounded, Halves);
}

#if defined(__AVX512F__)
constexpr __mmask16 all_lanes = 0xffff;
Floats widen_f16(Halves x) { return _mm512_maskz_cvtph_ps(all_lanes, __m256i(x)); }
Halves narrow_f16(Floats x) {
  return Halves(_mm512_maskz_cvtps_ph(all_lanes, x, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__)
Floats widen_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
Halves narrow_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
using Float16s = VectorOf<_Float16, lanes<float>>::Type;
Floats widen_f16(Halves x) { return __builtin_convertvector(Float16s(x), Floats); }
Halves narrow_f16(Floats x) { return Halves(__builtin_convertvector(x, Float16s)); }
#endif

template <typename From, typename To, To (*Convert)(From)>
void convert(const void* from, void* to, int64_t count) {
  constexpr int64_t from_size = sizeof(From) / lanes<float>;
  constexpr int64_t to_size = sizeof(To) / lanes<float>;
  const auto convert_some = [&](int64_t at, int64_t some) {
    From source{};
    __builtin_memcpy(&source, static_cast<const char*>(from) + (at * from_size), some * from_size);
    const To result = Convert(source);
    __builtin_memcpy(static_cast<char*>(to) + (at * to_size), &result, some * to_size);
  };
  int64_t at = 0;
  for (; at + lanes<float> <= count; at += lanes<float>) convert_some(at, lanes<float>);
  if (at < count) convert_some(at, count - at);
}

void f32_to_f64(const void* from, void* to, int64_t count) {
  for (int64_t at = 0; at < count; ++at) {
    static_cast<double*>(to)[at] = static_cast<const float*>(from)[at];
  }
}

}  // namespace

template <>
ConversionKernels kernels_for<ConversionKernels, compiled_isa>() {
  return {convert<Halves, Floats, widen_bf16>, convert<Floats, Halves, narrow_bf16>,
          convert<Halves, Floats, widen_f16>, convert<Floats, Halves, narrow_f16>, f32_to_f64};
}

}  // namespace graphopt::runtime
