// The 16-bit floats, as their bits. Generated source embeds this file where it needs them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "runtime/cuda/launch.h"

namespace graphopt::runtime {

GRAPHOPT_DEVICE f32 from_f16(u16 bits) { return __half2float(__ushort_as_half(bits)); }
GRAPHOPT_DEVICE u16 to_f16(f32 value) { return __half_as_ushort(__float2half_rn(value)); }
GRAPHOPT_DEVICE f32 from_bf16(u16 bits) { return __uint_as_float(static_cast<u32>(bits) << 16); }
GRAPHOPT_DEVICE u16 to_bf16(f32 value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

}  // namespace graphopt::runtime
