// Strided matrices, and how they get into the form that the product kernel reads.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

#include "runtime/kernels/kernels.h"
#include "runtime/work.h"

namespace graphopt::runtime {

template <typename T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  [[nodiscard]] Matrix from(int64_t row, int64_t column) const {
    return {data + (row * row_stride) + (column * column_stride), row_stride, column_stride};
  }
  [[nodiscard]] Matrix transposed() const { return {data, column_stride, row_stride}; }
  [[nodiscard]] Rows<T> rows() const { return {data, row_stride}; }
  operator Matrix<const T>() const { return {data, row_stride, column_stride}; }
};

// Copies a matrix with any strides into contiguous rows.
template <typename T>
void gather(const MatrixKernels<T>& kernels, Matrix<const T> from, Rows<T> to, int64_t rows,
            int64_t columns, Padding padding) {
  if (from.column_stride == 1) {
    kernels.copy(from.rows(), to, rows, columns, padding);
  } else if (from.row_stride == 1) {
    kernels.transpose(from.transposed().rows(), to, columns, rows, padding);
  } else {
    const int64_t width = padding == Padding::Zeros ? round_up(columns, kernels.lanes) : columns;
    for (int64_t row = 0; row < rows; ++row) {
      T* target = to[row];
      for (int64_t column = 0; column < columns; ++column) {
        target[column] = *from.from(row, column).data;
      }
      std::fill(target + columns, target + width, T{0});
    }
  }
}

// The reverse of `gather`.
template <typename T>
void scatter(const MatrixKernels<T>& kernels, Rows<const T> from, Matrix<T> to, int64_t rows,
             int64_t columns) {
  if (to.column_stride == 1) {
    kernels.copy(from, to.rows(), rows, columns, Padding::None);
  } else if (to.row_stride == 1) {
    kernels.transpose(from, to.transposed().rows(), rows, columns, Padding::None);
  } else {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        *to.from(row, column).data = from[row][column];
      }
    }
  }
}

// A product's right factor.
template <typename T>
struct Panels {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t panel_stride = 0;

  // Unless `column` starts a panel, the result serves only as far as that panel's end.
  [[nodiscard]] Panels from(const MatrixKernels<T>& kernels, int64_t row, int64_t column) const {
    return {data + (row * row_stride) + (column / kernels.panel_width * panel_stride) +
                (column % kernels.panel_width),
            row_stride, panel_stride};
  }
};

template <typename T>
int64_t packed_size(const MatrixKernels<T>& kernels, int64_t rows, int64_t columns) {
  return rows * round_up(columns, kernels.panel_width);
}

template <typename T>
int64_t packed_width(const MatrixKernels<T>& kernels, int64_t columns) {
  return std::min(kernels.panel_width, round_up(columns, kernels.lanes));
}

// Copies a matrix into `memory`, so that the product kernel reads each panel as one stream.
template <typename T>
void pack_panels(const MatrixKernels<T>& kernels, Matrix<const T> from, int64_t rows,
                 int64_t columns, int64_t width, T* memory) {
  // A row-major source is read in bands, whose rows the hardware can prefetch side by side.
  const int64_t band = from.column_stride == 1 && columns > width ? 8 : rows;
  for (int64_t row = 0; row < rows; row += band) {
    for (int64_t column = 0; column < columns; column += width) {
      gather<T>(kernels, from.from(row, column), {memory + (column * rows) + (row * width), width},
                std::min(band, rows - row), std::min(width, columns - column), Padding::Zeros);
    }
  }
}

template <typename T>
Panels<T> pack(const MatrixKernels<T>& kernels, Matrix<const T> from, int64_t rows, int64_t columns,
               T* memory) {
  const int64_t width = packed_width(kernels, columns);
  pack_panels(kernels, from, rows, columns, width, memory);
  return {memory, width, width * rows};
}

struct ProductSizes {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
};

// Without a pace yet. Fetches nothing of a matrix that is contiguous in neither direction.
template <typename T>
Prefetch prefetch_of(Matrix<const T> matrix, int64_t rows, int64_t columns) {
  if (matrix.column_stride != 1) {
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  if (matrix.column_stride != 1) return {};
  if (matrix.row_stride == columns) columns *= std::exchange(rows, 1);
  constexpr int64_t element = sizeof(T);
  return {.row = reinterpret_cast<const char*>(matrix.data),
          .row_bytes = columns * element,
          .row_stride = matrix.row_stride * element,
          .rows_left = rows};
}

// Sets the pace to finish within a product of these sizes, whose summed axis has so many `runs`.
template <typename T>
Prefetch paced(const MatrixKernels<T>& kernels, Prefetch prefetch, int64_t rows, int64_t columns,
               int64_t runs) {
  const int64_t steps = ceil_div(rows, tile_height) * ceil_div(columns, kernels.panel_width) * runs;
  prefetch.pace = ceil_div(prefetch.rows_left * ceil_div(prefetch.row_bytes, cache_line),
                           std::max<int64_t>(steps, 1));
  return prefetch;
}

// Returns the new count. A run that continues the last one in both factors is merged with it.
inline int64_t append_run(Run* runs, int64_t count, Run next, int64_t a_step, int64_t b_step) {
  if (count > 0) {
    Run& last = runs[count - 1];
    if (last.a + (last.length * a_step) == next.a && last.b + (last.length * b_step) == next.b) {
      last.length += next.length;
      return count;
    }
  }
  runs[count] = next;
  return count + 1;
}

// A product that prefetches is cut into runs of this length.
constexpr int64_t prefetch_interval = 64;

// out = a b + addend
template <typename T>
void multiply(const MatrixKernels<T>& kernels, ProductSizes sizes, Matrix<const T> a, Panels<T> b,
              Rows<const T> addend, Rows<T> out, std::span<Prefetch> prefetches = {}) {
  std::array<Run, 8> runs;
  const int64_t count =
      prefetches.empty() ? 1 : std::min(ceil_div(sizes.depth, prefetch_interval), std::ssize(runs));
  for (int64_t index = 0; index < count; ++index) {
    const int64_t first = index * prefetch_interval;
    runs[index] = {first * a.column_stride, first * b.row_stride,
                   index + 1 < count ? prefetch_interval : sizes.depth - first};
  }
  kernels.multiply({.rows = sizes.rows,
                    .columns = sizes.columns,
                    .runs = runs.data(),
                    .run_count = count,
                    .a = a.rows(),
                    .a_step = a.column_stride,
                    .b = b.data,
                    .b_step = b.row_stride,
                    .b_panel_stride = b.panel_stride,
                    .addend = addend,
                    .out = out,
                    .prefetches = prefetches.data(),
                    .prefetch_count = std::ssize(prefetches)});
}

}  // namespace graphopt::runtime
