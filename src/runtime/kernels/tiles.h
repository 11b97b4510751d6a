// The register-tiled product. `Dot` says what one element of each factor adds to a sum: it may be a
// number, or a 32-bit word of several narrow ones.
#pragma once

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {  // each instruction set needs its own copy

inline constexpr int panel_vectors = vector_registers / 8;

template <typename T>
inline constexpr int64_t panel_width = int64_t{panel_vectors} * lanes<T>;

// Sums take three quarters of the vector registers. Each row also needs an address register.
constexpr int tile_rows(int vectors) {
  return static_cast<int>(smaller(8, vector_registers * 3 / 4 / vectors));
}
static_assert(tile_rows(panel_vectors) == tile_height);

template <typename T, int Height>
[[gnu::always_inline]] inline void find_rows(const Rows<T>& rows, int64_t first,
                                             T* (&found)[Height]) {
  if (rows.offsets != nullptr) {
    GRAPHOPT_UNROLL
    for (int r = 0; r < Height; ++r) found[r] = rows.data + rows.offsets[first + r];
  } else {
    GRAPHOPT_UNROLL
    for (int r = 0; r < Height; ++r) found[r] = rows.data + ((first + r) * rows.stride);
  }
}

template <class Dot, typename T, int Height, int Vectors>
[[gnu::always_inline]] inline void sum_runs(const Product<T>& product, const T* (&a)[Height],
                                            const T* panel, Vector<T> (&sums)[Height][Vectors]) {
  for (const Run* run = product.runs; run != product.runs + product.run_count; ++run) {
    for (int64_t i = 0; i < product.prefetch_count; ++i) product.prefetches[i].advance();
    const int64_t a_step = product.a_step;
    const int64_t b_step = product.b_step;
    const T* b = panel + run->b;
    int64_t at = run->a;
    for (int64_t left = run->length; left > 0; --left, at += a_step, b += b_step) {
      keep_in_register(at);
      Vector<T> b_row[Vectors];
      GRAPHOPT_UNROLL
      for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + (v * lanes<T>));
      GRAPHOPT_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Vector<T> factor = Dot::spread(a[r] + at);
        GRAPHOPT_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Dot::add(sums[r][v], factor, b_row[v]);
      }
    }
  }
}

struct Range {
  int64_t begin;
  int64_t end;
};

// A strip of `a` stays in the first-level cache while `b` streams from the second.
template <class Dot, typename T, int Height, int Vectors>
[[gnu::noinline]] void multiply_tiles(const Product<T>& product, Range rows, Range panels) {
  constexpr int last = Vectors - 1;
  for (int64_t row = rows.begin; row < rows.end; row += Height) {
    const T* a[Height];
    T* out[Height];
    find_rows(product.a, row, a);
    find_rows(product.out, row, out);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const int64_t column = panel * panel_width<T>;
      Vector<T> sums[Height][Vectors];
      GRAPHOPT_UNROLL
      for (int r = 0; r < Height; ++r) {
        GRAPHOPT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          if (v * vector_bytes % cache_line == 0) {
            __builtin_prefetch(out[r] + column + (v * lanes<T>), 1);
          }
          sums[r][v] = Vector<T>{};
        }
      }
      sum_runs<Dot>(product, a, product.b + (panel * product.b_panel_stride), sums);

      const FirstLanes<T> tail(product.columns - column - (last * lanes<T>));
      if (product.addend.data != nullptr) {
        const T* addend[Height];
        find_rows(product.addend, row, addend);
        GRAPHOPT_UNROLL
        for (int r = 0; r < Height; ++r) {
          GRAPHOPT_UNROLL
          for (int v = 0; v < last; ++v)
            sums[r][v] = Dot::add(sums[r][v], load(addend[r] + column + (v * lanes<T>)));
          sums[r][last] =
              Dot::add(sums[r][last], tail.load(addend[r] + column + (last * lanes<T>)));
        }
      }
      GRAPHOPT_UNROLL
      for (int r = 0; r < Height; ++r) {
        GRAPHOPT_UNROLL
        for (int v = 0; v < last; ++v) store(out[r] + column + (v * lanes<T>), sums[r][v]);
        tail.store(out[r] + column + (last * lanes<T>), sums[r][last]);
      }
    }
  }
}

template <class Dot, typename T, int Vectors>
void multiply_panels(const Product<T>& product, Range panels) {
  constexpr int full = tile_rows(Vectors);
  int64_t row = product.rows / full * full;
  // The last two strips share their rows, as a very low tile cannot keep the multipliers busy.
  if (row < product.rows && row > 0) row -= full;
  if (row > 0) multiply_tiles<Dot, T, full, Vectors>(product, {0, row}, panels);
  while (row < product.rows) {
    const int64_t left = product.rows - row;
    with_constant<full>(left <= full ? left : (left + 1) / 2, [&]<int Height>() {
      multiply_tiles<Dot, T, Height, Vectors>(product, {row, row + Height}, panels);
      row += Height;
    });
  }
}

template <class Dot, typename T>
void multiply(const Product<T>& product) {
  const int64_t vectors = (product.columns + lanes<T> - 1) / lanes<T>;
  const int64_t wide = vectors / panel_vectors;
  if (wide > 0) multiply_panels<Dot, T, panel_vectors>(product, {0, wide});
  if (vectors % panel_vectors == 0) return;
  with_constant<panel_vectors - 1>(vectors % panel_vectors, [&]<int Vectors>() {
    multiply_panels<Dot, T, Vectors>(product, {wide, wide + 1});
  });
}

}  // namespace
}  // namespace graphopt::runtime
