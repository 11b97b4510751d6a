// Strided matrices, and how they get into the form that the product kernel reads.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/kernels/kernels.h"
#include "runtime/support/work.h"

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
};

template <typename T>
int64_t packed_size(const MatrixKernels<T>& kernels, int64_t rows, int64_t columns) {
  return rows * round_up(columns, kernels.panel_width);
}

// Copies a matrix into `memory`, so that the product kernel reads each panel as one stream.
template <typename T>
Panels<T> pack(const MatrixKernels<T>& kernels, Matrix<const T> from, int64_t rows, int64_t columns,
               T* memory) {
  const int64_t width = std::min(kernels.panel_width, round_up(columns, kernels.lanes));
  // A row-major source is read in bands, whose rows the hardware can prefetch side by side.
  const int64_t band = from.column_stride == 1 && columns > width ? 8 : rows;
  for (int64_t row = 0; row < rows; row += band) {
    for (int64_t column = 0; column < columns; column += width) {
      gather<T>(kernels, from.from(row, column), {memory + (column * rows) + (row * width), width},
                std::min(band, rows - row), std::min(width, columns - column), Padding::Zeros);
    }
  }
  return {memory, width, width * rows};
}

struct ProductSizes {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
};

// out = a b + addend
template <typename T>
void multiply(const MatrixKernels<T>& kernels, ProductSizes sizes, Matrix<const T> a, Panels<T> b,
              Rows<const T> addend, Rows<T> out) {
  const Run run{.length = sizes.depth};
  kernels.multiply({.rows = sizes.rows,
                    .columns = sizes.columns,
                    .runs = &run,
                    .run_count = 1,
                    .a = a.rows(),
                    .a_step = a.column_stride,
                    .b = b.data,
                    .b_step = b.row_stride,
                    .b_panel_stride = b.panel_stride,
                    .addend = addend,
                    .out = out});
}

}  // namespace graphopt::runtime
