#pragma once

#include "codegen/cpu/prelude/vectors.h"
#include "codegen/prelude/threefry.h"
#include "runtime/quick_draw.h"

namespace graphopt::generated {

// The positions first, first + step and so on, in halves of 32 bits.
template <int W>
struct Positions {
  GRAPHOPT_INLINE Positions(i64 first, i64 step)
      : low((iota<u32, W>() * static_cast<u32>(step)) + static_cast<u32>(first)),
        high(splat<W>(static_cast<u32>(first >> 32))) {
    if constexpr (W > 1) {
      if ((first ^ (first + ((W - 1) * step))) >> 32 != 0) [[unlikely]] {
        high = convert<u32>(((iota<i64, W>() * step) + first) >> 32);
      }
    }
  }

  Vec<u32, W> low, high;
};

// The primitives Draw and QuickDraw of loops/expr.h.
template <int W = 1>
GRAPHOPT_INLINE Vec<f32, W> draw(u64 key, i64 first, i64 step = 0) {
  const Positions<W> at(first, step);
  return convert<f32>(convert<i32>(threefry(key, at.low, at.high) >> 8)) * 0x1p-24F;
}
template <int W = 1>
GRAPHOPT_INLINE Vec<f32, W> quick_draw(u64 key, i64 first, i64 step = 0) {
  const Positions<W> at(first, step);
  return convert<f32>(convert<i32>(quick_bits(key, at.low, at.high))) * 0x1p-24F;
}

template <int W>
GRAPHOPT_INLINE Vec<f32, W> uniform(u64 seed, i64 stream, i64 first, i64 step) {
  return draw<W>(stream_key(seed, stream), first, step);
}

}  // namespace graphopt::generated
