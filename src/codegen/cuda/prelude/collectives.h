// What a block's threads compute together. It has groups of kLanes neighbouring threads, a power of
// two, and each group works on one row. Every thread of the block must make each of these calls.
#pragma once

#include "codegen/cuda/prelude/arithmetic.h"

namespace graphopt::generated {

constexpr int kWarp = 32;

enum class Combiner : u8 { Sum, Product, Max, Min };

template <Combiner kHow, class T>
GRAPHOPT_DEVICE T combine(T a, T b) {
  if constexpr (kHow == Combiner::Sum) return add(a, b);
  if constexpr (kHow == Combiner::Product) return multiply(a, b);
  return kHow == Combiner::Max ? max(a, b) : min(a, b);
}

// The value that another thread of this warp has. The plus widens the types that cannot be
// shuffled.
template <class T>
GRAPHOPT_DEVICE T value_of(unsigned thread, T value) {
  return static_cast<T>(__shfl_sync(kWholeWarp, +value, static_cast<int>(thread % kWarp)));
}

template <int kFirst, int kEnd, Combiner kHow, class T>
GRAPHOPT_DEVICE T combine_at_distances(T value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd && distance < kWarp; distance *= 2)
    value = combine<kHow>(value, value_of(threadIdx.x ^ distance, value));
  return value;
}

// Each thread gets its group's total.
template <int kLanes, int kThreads, Combiner kHow, class T>
GRAPHOPT_DEVICE T reduce_row(T value) {
  value = combine_at_distances<1, kLanes, kHow>(value);
  if constexpr (kLanes > kWarp) {
    __shared__ T totals[kThreads / kWarp];
    if (threadIdx.x % kWarp == 0) totals[threadIdx.x / kWarp] = value;
    __syncthreads();
    const T* own = totals + (threadIdx.x / kLanes * (kLanes / kWarp));
    value = own[0];
#pragma unroll
    for (int warp = 1; warp < kLanes / kWarp; ++warp) value = combine<kHow>(value, own[warp]);
    __syncthreads();
  }
  return value;
}

// Each thread of the first group gets the total of its like in all the groups.
template <int kLanes, int kThreads, Combiner kHow, class T>
GRAPHOPT_DEVICE T reduce_column(T value) {
  constexpr int kStride = kLanes > kWarp ? kLanes : kWarp;
  value = combine_at_distances<kLanes, kWarp, kHow>(value);
  if constexpr (kThreads > kStride) {
    __shared__ T cells[kThreads];
    cells[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x < kLanes) {
      for (int other = kStride; other < kThreads; other += kStride)
        value = combine<kHow>(value, cells[threadIdx.x + other]);
    }
    __syncthreads();
  }
  return value;
}

// The running total up to this thread, starting from `carry`, which then takes in the whole group.
template <int kLanes, int kThreads, Combiner kHow, class T>
GRAPHOPT_DEVICE T scan_row(T value, T& carry) {
  constexpr int kInWarp = kLanes < kWarp ? kLanes : kWarp;
#pragma unroll
  for (int distance = 1; distance < kInWarp; distance *= 2) {
    const T earlier = value_of(threadIdx.x - distance, value);
    if (static_cast<int>(threadIdx.x % kInWarp) >= distance) value = combine<kHow>(earlier, value);
  }
  if constexpr (kLanes > kWarp) {
    __shared__ T totals[kThreads / kWarp];
    if (threadIdx.x % kWarp == kWarp - 1) totals[threadIdx.x / kWarp] = value;
    __syncthreads();
    const unsigned first = threadIdx.x / kLanes * (kLanes / kWarp);
    for (unsigned warp = first; warp < first + (kLanes / kWarp); ++warp) {
      if (warp == threadIdx.x / kWarp) value = combine<kHow>(carry, value);
      carry = combine<kHow>(carry, totals[warp]);
    }
    __syncthreads();
  } else {
    value = combine<kHow>(carry, value);
    carry = kLanes == 1 ? value : value_of(threadIdx.x | (kLanes - 1), value);
  }
  return value;
}

}  // namespace graphopt::generated
