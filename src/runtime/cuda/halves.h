// The 16-bit floats, as their bits. Generated source embeds this file where it needs them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "runtime/cuda/launch.h"

namespace graphopt::runtime {

GRAPHOPT_DEVICE f32 from_f16(u16 bits) { return __half2float(__ushort_as_half(bits)); }
GRAPHOPT_DEVICE f32 from_bf16(u16 bits) { return __uint_as_float(static_cast<u32>(bits) << 16); }

// A GPU converts pairs four times as fast as single values, which go through the unit for exp and
// log.
GRAPHOPT_DEVICE u16 to_f16(f32 value) { return __half_as_ushort(__floats2half2_rn(value, 0).x); }
GRAPHOPT_DEVICE u16 to_bf16(f32 value) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(0, value);
  u32 bits = 0;
  memcpy(&bits, &pair, sizeof bits);
  return static_cast<u16>(bits >> 16);
}

}  // namespace graphopt::runtime
