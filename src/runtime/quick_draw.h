// The hash behind dropout. Generated kernels and the attention routines share it, so that a site
// drops the same elements whether or not it is fused. Generated source embeds this file.
#pragma once

#include "runtime/kernel_call.h"

#ifdef __CUDACC__
#define GRAPHOPT_HASH __host__ __device__ __forceinline__
#else
#define GRAPHOPT_HASH [[gnu::always_inline]] inline
#endif

namespace graphopt::runtime {

// 24 bits from a key and the halves of an element's position. The position is spread by the golden
// ratio, and then goes through MurmurHash3's finalizer, less the last step, which changes only low
// bits. `Words` is u32, or a vector of them.
template <class Words>
GRAPHOPT_HASH Words quick_bits(u64 key, Words low, Words high) {
  Words bits = (low + static_cast<u32>(key)) * 0x9e3779b1U;
  bits = (bits ^ (bits >> 16) ^ (high + static_cast<u32>(key >> 32))) * 0x85ebca6bU;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
  return bits >> 8;
}

}  // namespace graphopt::runtime
