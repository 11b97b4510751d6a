#pragma once

#include "codegen/prelude/threefry.h"
#include "runtime/cuda/launch.h"
#include "runtime/quick_draw.h"

namespace graphopt::generated {

GRAPHOPT_DEVICE u64 seed_of(const LaunchContext& context) {
  return context.seed + (context.device_seed != nullptr ? *context.device_seed : 0);
}

// The primitives Draw and QuickDraw of loops/expr.h, which give the numbers that the CPU does.
GRAPHOPT_DEVICE f32 draw(u64 key, i64 position) {
  const u32 bits = threefry(key, static_cast<u32>(position), static_cast<u32>(position >> 32));
  return static_cast<f32>(bits >> 8) * 0x1p-24F;
}
GRAPHOPT_DEVICE f32 quick_draw(u64 key, i64 position) {
  return static_cast<f32>(quick_bits<u32>(key, position, position >> 32)) * 0x1p-24F;
}

GRAPHOPT_DEVICE f32 uniform(u64 seed, i64 stream, i64 counter) {
  return draw(stream_key(seed, stream), counter);
}

}  // namespace graphopt::generated
