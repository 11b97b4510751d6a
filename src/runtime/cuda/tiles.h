// Products of 64 by 64 tiles. Each of a block's 256 threads holds 4 by 4 of a tile's elements.
#pragma once

#include "runtime/cuda/launch.h"

namespace graphopt::runtime::cuda {

inline constexpr int kTile = 64;
inline constexpr int kTileThreads = 256;
inline constexpr int kOwn = 4;
inline constexpr int kThreadsAcross = kTile / kOwn;

GRAPHOPT_DEVICE int own_row(int i) {
  return static_cast<int>(threadIdx.x / kThreadsAcross * kOwn) + i;
}
GRAPHOPT_DEVICE int own_column(int j) {
  return static_cast<int>(threadIdx.x % kThreadsAcross * kOwn) + j;
}

template <class Visit>
GRAPHOPT_DEVICE void for_each_own(const Visit& visit) {
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) visit(i, j);
  }
}

// Combines a value over the threads that share a row.
template <class T, class Combine>
GRAPHOPT_DEVICE T across_row(T value, const Combine& combine) {
#pragma unroll
  for (int distance = kThreadsAcross / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

// One step of a sum: an element for each of a tile's rows, or columns. The padding spreads a column
// of these over the banks, and keeps a thread's four elements aligned.
template <class T>
struct alignas(16) Line {
  T at[kTile + (16 / sizeof(T))];
};

// A block's shared memory, which for doubles is near the 48 KiB that a kernel may declare.
template <class T>
struct Stage {
  static constexpr int kSteps = 64 / sizeof(T);

  Line<T> left[kSteps];
  Line<T> right[kSteps];
  Line<T> weights[kTile];
};

template <class T>
struct Tile {
  T at[kOwn][kOwn] = {};

  // at[row][column] += the sum over the steps of left[step].at[row] * right[step].at[column]
  __device__ __forceinline__ void add_steps(const Line<T>* left, const Line<T>* right) {
#pragma unroll
    for (int step = 0; step < Stage<T>::kSteps; ++step) {
      for_each_own([&](int i, int j) {
        at[i][j] = fma(left[step].at[own_row(i)], right[step].at[own_column(j)], at[i][j]);
      });
    }
  }
};

// The product of each row of `a` with each row of `b`. Both give zeros outside their sizes.
template <class T, class Matrix>
GRAPHOPT_DEVICE Tile<T> row_products(Stage<T>& stage, const Matrix& a, const Matrix& b) {
  constexpr int kSteps = Stage<T>::kSteps;
  Tile<T> tile;
  for (int first = 0; first < a.columns; first += kSteps) {
    for (auto cell = static_cast<int>(threadIdx.x); cell < kTile * kSteps; cell += kTileThreads) {
      const int row = cell / kSteps;
      const int step = cell % kSteps;
      stage.left[step].at[row] = a(row, first + step);
      stage.right[step].at[row] = b(row, first + step);
    }
    __syncthreads();
    tile.add_steps(stage.left, stage.right);
    __syncthreads();
  }
  return tile;
}

// total += weights b, or with `kTransposes` the same for the transposed weights.
template <bool kTransposes, class T, class Matrix>
GRAPHOPT_DEVICE void add_weighted(Stage<T>& stage, const Tile<T>& weights, const Matrix& b,
                                  Tile<T>& total) {
  constexpr int kSteps = Stage<T>::kSteps;
  for_each_own([&](int i, int j) {
    (kTransposes ? stage.weights[own_row(i)].at[own_column(j)]
                 : stage.weights[own_column(j)].at[own_row(i)]) = weights.at[i][j];
  });
  for (int first = 0; first < kTile && first < b.rows; first += kSteps) {
    for (auto cell = static_cast<int>(threadIdx.x); cell < kTile * kSteps; cell += kTileThreads)
      stage.right[cell / kTile].at[cell % kTile] = b(first + (cell / kTile), cell % kTile);
    __syncthreads();
    total.add_steps(stage.weights + first, stage.right);
    __syncthreads();
  }
}

}  // namespace graphopt::runtime::cuda
