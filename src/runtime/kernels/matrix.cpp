// The register-tiled product, and the copies that feed it.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/simd.h"

namespace graphopt::runtime {
namespace {

constexpr int panel_vectors = vector_registers / 8;

template <typename T>
constexpr int64_t panel_width = int64_t{panel_vectors} * lanes<T>;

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

template <typename T, int Height, int Vectors>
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
        const Vector<T> factor = broadcast(a[r][at]);
        GRAPHOPT_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += factor * b_row[v];
      }
    }
  }
}

struct Range {
  int64_t begin;
  int64_t end;
};

// A strip of `a` stays in the first-level cache while `b` streams from the second.
template <typename T, int Height, int Vectors>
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
      sum_runs(product, a, product.b + (panel * product.b_panel_stride), sums);

      const FirstLanes<T> tail(product.columns - column - (last * lanes<T>));
      if (product.addend.data != nullptr) {
        const T* addend[Height];
        find_rows(product.addend, row, addend);
        GRAPHOPT_UNROLL
        for (int r = 0; r < Height; ++r) {
          GRAPHOPT_UNROLL
          for (int v = 0; v < last; ++v) sums[r][v] += load(addend[r] + column + (v * lanes<T>));
          sums[r][last] += tail.load(addend[r] + column + (last * lanes<T>));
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

template <typename T, int Vectors>
void multiply_panels(const Product<T>& product, Range panels) {
  constexpr int full = tile_rows(Vectors);
  int64_t row = product.rows / full * full;
  // The last two strips share their rows, as a very low tile cannot keep the multipliers busy.
  if (row < product.rows && row > 0) row -= full;
  if (row > 0) multiply_tiles<T, full, Vectors>(product, {0, row}, panels);
  while (row < product.rows) {
    const int64_t left = product.rows - row;
    with_constant<full>(left <= full ? left : (left + 1) / 2, [&]<int Height>() {
      multiply_tiles<T, Height, Vectors>(product, {row, row + Height}, panels);
      row += Height;
    });
  }
}

template <typename T>
void multiply(const Product<T>& product) {
  const int64_t vectors = (product.columns + lanes<T> - 1) / lanes<T>;
  const int64_t wide = vectors / panel_vectors;
  if (wide > 0) multiply_panels<T, panel_vectors>(product, {0, wide});
  if (vectors % panel_vectors == 0) return;
  with_constant<panel_vectors - 1>(vectors % panel_vectors, [&]<int Vectors>() {
    multiply_panels<T, Vectors>(product, {wide, wide + 1});
  });
}

template <typename T>
void copy(Rows<const T> from, Rows<T> to, int64_t rows, int64_t columns, Padding padding) {
  const int64_t whole = columns / lanes<T> * lanes<T>;
  const FirstLanes<T> read(columns - whole);
  const FirstLanes<T> written(padding == Padding::Zeros ? lanes<T> : columns - whole);
  for (int64_t row = 0; row < rows; ++row) {
    const T* source = from[row];
    T* target = to[row];
    for (int64_t at = 0; at < whole; at += lanes<T>) store(target + at, load(source + at));
    if (whole < columns) written.store(target + whole, read.load(source + whole));
  }
}

// Swaps the off-diagonal quarters of ever smaller blocks.
template <typename T, int Size = lanes<T> / 2>
[[gnu::always_inline]] inline void transpose_square(Vector<T> (&square)[lanes<T>]) {
  constexpr int n = lanes<T>;
  GRAPHOPT_UNROLL
  for (int row = 0; row < n; ++row) {
    if ((row & Size) != 0) continue;
    [&]<int... Lane>(Sequence<Lane...>) {
      const Vector<T> upper = square[row];
      const Vector<T> lower = square[row + Size];
      square[row] =
          __builtin_shufflevector(upper, lower, ((Lane & Size) != 0 ? n + Lane - Size : Lane)...);
      square[row + Size] =
          __builtin_shufflevector(upper, lower, ((Lane & Size) != 0 ? n + Lane : Lane + Size)...);
    }(sequence<n>());
  }
  if constexpr (Size > 1) transpose_square<T, Size / 2>(square);
}

// Transposes the squares of `height` rows, at most a vector's worth.
template <typename T, bool IsFull, typename Target>
[[gnu::always_inline]] inline void transpose_band(const T* (&sources)[lanes<T>], int64_t height,
                                                  int64_t columns, Padding padding, Target target) {
  const FirstLanes<T> written(IsFull || padding == Padding::Zeros ? lanes<T> : height);
  const auto transpose_at = [&](int64_t column, int64_t width,
                                auto read) __attribute__((always_inline)) {
    Vector<T> square[lanes<T>];
    GRAPHOPT_UNROLL
    for (int i = 0; i < lanes<T>; ++i) {
      square[i] = IsFull || i < height ? read.load(sources[i] + column) : Vector<T>{};
    }
    transpose_square<T>(square);
    GRAPHOPT_UNROLL
    for (int i = 0; i < lanes<T>; ++i) {
      if (i == width) break;
      written.store(target(column + i), square[i]);
    }
  };
  int64_t column = 0;
  for (; column + lanes<T> <= columns; column += lanes<T>)
    transpose_at(column, lanes<T>, AllLanes<T>{});
  if (column < columns) transpose_at(column, columns - column, FirstLanes<T>(columns - column));
}

template <typename T>
void transpose(Rows<const T> from, Rows<T> to, int64_t rows, int64_t columns, Padding padding) {
  const T* sources[lanes<T>] = {};
  int64_t row = 0;
  for (; row + lanes<T> <= rows; row += lanes<T>) {
    find_rows(from, row, sources);
    T* const corner = to.data + row;
    if (to.offsets != nullptr) {
      transpose_band<T, true>(sources, lanes<T>, columns, padding,
                              [=](int64_t column) { return corner + to.offsets[column]; });
    } else {
      transpose_band<T, true>(sources, lanes<T>, columns, padding,
                              [=](int64_t column) { return corner + (column * to.stride); });
    }
  }
  if (row == rows) return;
  for (int i = 0; row + i < rows; ++i) sources[i] = from[row + i];
  transpose_band<T, false>(sources, rows - row, columns, padding,
                           [=](int64_t column) { return to[column] + row; });
}

template <typename T>
void accumulate(const T* from, T* to, int64_t count) {
  for (int64_t at = 0; at < count; at += lanes<T>) {
    const FirstLanes<T> part(count - at);
    part.store(to + at, part.load(to + at) + part.load(from + at));
  }
}

template <typename T>
void dot_rows(Rows<const T> a, Rows<const T> b, const T* addend, T* dots, int64_t rows,
              int64_t columns) {
  constexpr int chains = 4;
  for (int64_t row = 0; row < rows; ++row) {
    const T* left = a[row];
    const T* right = b[row];
    Vector<T> sums[chains] = {};
    int64_t at = 0;
    while (at + (chains * lanes<T>) <= columns) {
      GRAPHOPT_UNROLL
      for (Vector<T>& sum : sums) {
        sum += load(left + at) * load(right + at);
        at += lanes<T>;
      }
    }
    Vector<T> total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (; at < columns; at += lanes<T>) {
      const FirstLanes<T> part(columns - at);
      total += part.load(left + at) * part.load(right + at);
    }
    dots[row] = sum_lanes<T>(total) + (addend != nullptr ? addend[row] : 0);
  }
}

template <typename T>
constexpr MatrixKernels<T> kernels{lanes<T>,     panel_width<T>, multiply<T>, copy<T>,
                                   transpose<T>, accumulate<T>,  dot_rows<T>};

}  // namespace

template <>
MatrixKernels<float> kernels_for<MatrixKernels<float>, compiled_isa>() {
  return kernels<float>;
}

template <>
MatrixKernels<double> kernels_for<MatrixKernels<double>, compiled_isa>() {
  return kernels<double>;
}

}  // namespace graphopt::runtime
