#pragma once

struct __nv_bfloat16 {
  unsigned short bits;
};

inline __nv_bfloat16 __float2bfloat16_rn(float value) {
  if (__builtin_isnan(value)) return {0x7fff};
  const auto bits = __builtin_bit_cast(unsigned, value);
  return {static_cast<unsigned short>((bits + 0x7fff + (bits >> 16) % 2) >> 16)};
}

struct __nv_bfloat162 {
  __nv_bfloat16 x, y;
};
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  return {__float2bfloat16_rn(x), __float2bfloat16_rn(y)};
}
