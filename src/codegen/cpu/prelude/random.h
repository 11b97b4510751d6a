#pragma once

#include "codegen/cpu/prelude/vectors.h"
#include "codegen/prelude/threefry.h"

namespace graphopt::generated {

// In [0, 1), for the counters first, first + step and so on.
template <int W>
GRAPHOPT_INLINE Vec<f32, W> uniform(u64 seed, i64 stream, i64 first, i64 step) {
  const u64 key = stream_key(seed, stream);
  const auto low = splat<W>(static_cast<u32>(first)) + (iota<u32, W>() * static_cast<u32>(step));
  const auto high = splat<W>(static_cast<u32>(first >> 32));
  const auto bits = threefry(key, low, low < static_cast<u32>(first) ? high + 1 : high);
  return convert<f32>(convert<i32>(bits >> 8)) * 0x1p-24F;
}

}  // namespace graphopt::generated
