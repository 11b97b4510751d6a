#pragma once

#include "codegen/prelude/threefry.h"
#include "runtime/cuda/launch.h"

namespace graphopt::generated {

GRAPHOPT_DEVICE u64 seed_of(const LaunchContext& context) {
  return context.seed + (context.device_seed != nullptr ? *context.device_seed : 0);
}

// In [0, 1), and the number that the CPU draws from the same seed.
GRAPHOPT_DEVICE f32 uniform(u64 seed, i64 stream, i64 counter) {
  const u32 bits = threefry(stream_key(seed, stream), static_cast<u32>(counter),
                            static_cast<u32>(counter >> 32));
  return static_cast<f32>(bits >> 8) * 0x1p-24F;
}

}  // namespace graphopt::generated
