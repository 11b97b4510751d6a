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

template <typename T, int Height, int Vectors>
[[gnu::noinline]] void multiply_tile(const Product<T>& product, int64_t row, int64_t column) {
  const T* a[Height];
  T* out[Height];
  GRAPHOPT_UNROLL
  for (int r = 0; r < Height; ++r) {
    a[r] = product.a[row + r];
    out[r] = product.out[row + r] + column;
    GRAPHOPT_UNROLL
    for (int v = 0; v < Vectors; ++v) __builtin_prefetch(out[r] + (v * lanes<T>), 1);
  }

  Vector<T> sums[Height][Vectors] = {};
  const T* panel = product.b + (column / panel_width<T> * product.b_panel_stride);
  const int64_t a_step = product.a_step;
  const int64_t b_step = product.b_step;
  for (const Run* run = product.runs; run != product.runs + product.run_count; ++run) {
    const T* b = panel + run->b;
    int64_t at = run->a;
    for (int64_t left = run->length; left > 0; --left, at += a_step, b += b_step) {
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

  constexpr int last = Vectors - 1;
  const FirstLanes<T> tail(product.columns - column - (last * lanes<T>));
  if (product.addend.data != nullptr) {
    GRAPHOPT_UNROLL
    for (int r = 0; r < Height; ++r) {
      const T* addend = product.addend[row + r] + column;
      GRAPHOPT_UNROLL
      for (int v = 0; v < last; ++v) sums[r][v] += load(addend + (v * lanes<T>));
      sums[r][last] += tail.load(addend + (last * lanes<T>));
    }
  }
  GRAPHOPT_UNROLL
  for (int r = 0; r < Height; ++r) {
    GRAPHOPT_UNROLL
    for (int v = 0; v < last; ++v) store(out[r] + (v * lanes<T>), sums[r][v]);
    tail.store(out[r] + (last * lanes<T>), sums[r][last]);
  }
}

// A strip of `a` stays in the first-level cache while `b` streams from the second.
template <typename T>
void multiply(const Product<T>& product) {
  const auto vectors_at = [&](int64_t column) {
    return smaller(panel_vectors, (product.columns - column + lanes<T> - 1) / lanes<T>);
  };
  if (product.columns == 0) return;
  const int64_t full_height = tile_rows(static_cast<int>(vectors_at(0)));
  for (int64_t row = 0; row < product.rows;) {
    // The last two strips share their rows, as a very low tile cannot keep the multipliers busy.
    const int64_t left = product.rows - row;
    const int64_t height = left <= full_height ? left : smaller(full_height, (left + 1) / 2);
    for (int64_t column = 0; column < product.columns; column += panel_width<T>) {
      with_constant<panel_vectors>(vectors_at(column), [&]<int Vectors>() {
        with_constant<tile_rows(Vectors)>(
            height, [&]<int Height>() { multiply_tile<T, Height, Vectors>(product, row, column); });
      });
    }
    row += height;
  }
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

template <typename T>
void transpose(Rows<const T> from, Rows<T> to, int64_t rows, int64_t columns, Padding padding) {
  for (int64_t row = 0; row < rows; row += lanes<T>) {
    const int64_t height = smaller(rows - row, lanes<T>);
    const FirstLanes<T> written(padding == Padding::Zeros ? lanes<T> : height);
    const T* sources[lanes<T>];
    for (int i = 0; i < height; ++i) sources[i] = from[row + i];

    for (int64_t column = 0; column < columns; column += lanes<T>) {
      const int64_t width = columns - column;
      const FirstLanes<T> read(width);
      Vector<T> square[lanes<T>];
      GRAPHOPT_UNROLL
      for (int i = 0; i < lanes<T>; ++i) {
        square[i] = i < height ? read.load(sources[i] + column) : Vector<T>{};
      }
      transpose_square<T>(square);
      GRAPHOPT_UNROLL
      for (int i = 0; i < lanes<T>; ++i) {
        if (i < width) written.store(to[column + i] + row, square[i]);
      }
    }
  }
}

template <typename T>
void accumulate(const T* from, T* to, int64_t count) {
  for (int64_t at = 0; at < count; at += lanes<T>) {
    const FirstLanes<T> part(count - at);
    part.store(to + at, part.load(to + at) + part.load(from + at));
  }
}

template <typename T>
constexpr MatrixKernels<T> kernels{lanes<T>, panel_width<T>, multiply<T>,
                                   copy<T>,  transpose<T>,   accumulate<T>};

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
