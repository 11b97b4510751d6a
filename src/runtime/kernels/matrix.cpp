// The product in f32 and f64, and the copies that feed it.
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/tiles.h"

namespace graphopt::runtime {
namespace {

template <typename T>
struct MultiplyAdd {
  static Vector<T> spread(const T* a) { return broadcast(*a); }
  static Vector<T> add(Vector<T> sum, Vector<T> a, Vector<T> b) { return sum + (a * b); }
  static Vector<T> add(Vector<T> sum, Vector<T> addend) { return sum + addend; }
};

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
constexpr MatrixKernels<T> kernels{lanes<T>,   panel_width<T>, multiply<MultiplyAdd<T>>,
                                   copy<T>,    transpose<T>,   accumulate<T>,
                                   dot_rows<T>};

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
