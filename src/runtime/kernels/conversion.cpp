// Conversions between floating-point types.
#include "runtime/kernels/elements.h"

namespace graphopt::runtime {
namespace {

Floats round_to_bf16(Floats x) { return widen_bf16(narrow_bf16(x)); }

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
  return {convert<Halves, Floats, widen_bf16>,
          convert<Floats, Halves, narrow_bf16>,
          convert<Halves, Floats, widen_f16>,
          convert<Floats, Halves, narrow_f16>,
          f32_to_f64,
          convert<Floats, Floats, round_to_bf16>};
}

}  // namespace graphopt::runtime
