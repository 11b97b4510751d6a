// Counter-based random numbers: Threefry-2x32 with 20 rounds (Salmon et al., 2011). A number
// depends only on the seed, its stream and its counter, whichever thread or lane draws it.
#pragma once

#include "codegen/prelude/integers.h"

namespace graphopt::generated {

template <int A, int B, int C, int D, class V>
GRAPHOPT_INLINE void mix_four_rounds(V& x, V& y) {
  x += y, y = ((y << A) | (y >> (32 - A))) ^ x;
  x += y, y = ((y << B) | (y >> (32 - B))) ^ x;
  x += y, y = ((y << C) | (y >> (32 - C))) ^ x;
  x += y, y = ((y << D) | (y >> (32 - D))) ^ x;
}

template <class V>
GRAPHOPT_INLINE V threefry(u64 key, V x, V y) {
  const auto k0 = static_cast<u32>(key);
  const auto k1 = static_cast<u32>(key >> 32);
  const u32 k2 = k0 ^ k1 ^ 0x1bd11bda;
  x += k0, y += k1;
  mix_four_rounds<13, 15, 26, 6>(x, y);
  x += k1, y += k2 + 1;
  mix_four_rounds<17, 29, 16, 24>(x, y);
  x += k2, y += k0 + 2;
  mix_four_rounds<13, 15, 26, 6>(x, y);
  x += k0, y += k1 + 3;
  mix_four_rounds<17, 29, 16, 24>(x, y);
  x += k1, y += k2 + 4;
  mix_four_rounds<13, 15, 26, 6>(x, y);
  return x + k2;
}

// An odd multiplier keeps the keys of different streams and of nearby seeds apart.
GRAPHOPT_INLINE u64 stream_key(u64 seed, i64 stream) {
  return seed + (static_cast<u64>(stream) * 0x9e3779b97f4a7c15);
}

}  // namespace graphopt::generated
