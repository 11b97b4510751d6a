// Matrices of any element type, and how they become the words that kernels/narrow.h describes.
#pragma once

#include <dlpack/dlpack.h>

#include <array>

#include "runtime/kernels/narrow.h"
#include "runtime/support/matrix.h"

namespace graphopt::runtime {

constexpr Element element_of(DLDataType dtype) {
  if (dtype.code == kDLBfloat) return Element::Bf16;
  if (dtype.code == kDLFloat) return dtype.bits == 16 ? Element::F16 : Element::F32;
  if (dtype.code == kDLUInt) return Element::U8;
  return dtype.bits == 8 ? Element::I8 : Element::I32;
}

struct AnyMatrix {
  Matrix<char> bytes;  // whose strides count bytes
  Element element = Element::F32;

  static AnyMatrix of(Matrix<const float> matrix, Element element = Element::F32) {
    return {{reinterpret_cast<char*>(const_cast<float*>(matrix.data)), 4 * matrix.row_stride,
             4 * matrix.column_stride},
            element};
  }

  [[nodiscard]] AnyMatrix from(int64_t row, int64_t column) const {
    return bytes.data != nullptr ? AnyMatrix{bytes.from(row, column), element} : AnyMatrix{};
  }
  [[nodiscard]] AnyMatrix transposed() const { return {bytes.transposed(), element}; }
  [[nodiscard]] bool has_contiguous_rows() const {
    return bytes.column_stride == bytes_of(element);
  }
  [[nodiscard]] Lines rows() const { return {bytes.data, bytes.row_stride, element}; }
  // Only for elements of 32 bits.
  [[nodiscard]] Matrix<float> words() const {
    return {reinterpret_cast<float*>(bytes.data), bytes.row_stride / 4, bytes.column_stride / 4};
  }

  // Without a pace yet.
  [[nodiscard]] Prefetch prefetch(int64_t rows, int64_t columns) const {
    if (!has_contiguous_rows()) return transposed().prefetch_rows(columns, rows);
    return prefetch_rows(rows, columns);
  }

 private:
  [[nodiscard]] Prefetch prefetch_rows(int64_t rows, int64_t columns) const {
    return prefetch_of<char>({bytes.data, bytes.row_stride}, rows, columns * bytes_of(element));
  }
};

// Packs matrices whose rows or whose columns are contiguous.
struct WordPacker {
  MatrixKernels<float> matrices = best_kernels<MatrixKernels<float>>();
  WordKernels kernels = best_kernels<WordKernels>();

  static constexpr int64_t words_in(int64_t depth, Element as) {
    return ceil_div(depth * bytes_of(as), 4);
  }

  // An odd number of cache lines, so that a column spreads over all cache sets.
  static constexpr int64_t padded(int64_t words) {
    constexpr int64_t line = cache_line / 4;
    return (ceil_div(words, line) | 1) * line;
  }

  static constexpr int64_t left_size(int64_t rows, int64_t words) {
    return std::max(rows * padded(words), words * padded(rows));
  }

  // A left factor, in `left_size` words of memory.
  Matrix<const float> pack_left(AnyMatrix a, Element as, int64_t rows, int64_t depth,
                                float* memory) const {
    if (a.has_contiguous_rows()) {
      const Matrix<float> packed{memory, padded(words_in(depth, as))};
      kernels.pack_along(a.rows(), as, packed.rows(), rows, depth);
      return packed;
    }
    const Matrix<float> packed{memory, padded(rows)};
    kernels.pack_across(a.transposed().rows(), as, packed.rows(), depth, rows);
    return packed.transposed();
  }

  // A right factor, in panels of `width` columns that lie `panel_stride` words apart.
  void pack_right(AnyMatrix b, Element as, int64_t depth, int64_t columns, int64_t width,
                  int64_t panel_stride, float* memory) const {
    const int64_t in_word = 4 / bytes_of(as);
    const auto place = [&](int64_t at, int64_t column) -> Rows<float> {
      return {memory + (column / width * panel_stride) + (at / in_word * width) + (column % width),
              width};
    };
    if (b.has_contiguous_rows()) {
      // It is read in bands, whose rows the hardware can prefetch side by side.
      const int64_t band = columns > width ? 16 : depth;
      for (int64_t at = 0; at < depth; at += band) {
        for (int64_t column = 0; column < columns; column += width) {
          kernels.pack_across(b.from(at, column).rows(), as, place(at, column),
                              std::min(band, depth - at), std::min(width, columns - column));
        }
      }
      return;
    }
    constexpr int64_t most_words = 256;  // of a vector of columns, for the first-level cache
    alignas(cache_line) std::array<float, 16 * padded(most_words)> staged;
    for (int64_t column = 0; column < columns; column += matrices.lanes) {
      const int64_t count = std::min(matrices.lanes, columns - column);
      for (int64_t at = 0; at < depth; at += most_words * in_word) {
        const int64_t length = std::min(most_words * in_word, depth - at);
        const AnyMatrix piece = b.from(at, column).transposed();
        Rows<const float> words = piece.words().rows();
        if (b.element != as || length % in_word != 0 ||
            (reinterpret_cast<intptr_t>(piece.bytes.data) | piece.bytes.row_stride) % 4 != 0) {
          words = {staged.data(), padded(most_words)};
          kernels.pack_along(piece.rows(), as, {staged.data(), words.stride}, count, length);
        }
        matrices.transpose(words, place(at, column), count, words_in(length, as), Padding::Zeros);
      }
    }
  }

  Panels<float> pack_right(AnyMatrix b, Element as, int64_t depth, int64_t columns,
                           float* memory) const {
    const int64_t width = packed_width(matrices, columns);
    const int64_t panel_stride = width * words_in(depth, as);
    pack_right(b, as, depth, columns, width, panel_stride, memory);
    return {memory, width, panel_stride};
  }

  // As `multiply` of matrix.h, with the depth in words.
  void multiply(Element as, ProductSizes sizes, Matrix<const float> a, Panels<float> b,
                Rows<const float> addend, Rows<float> out,
                std::span<Prefetch> prefetches = {}) const {
    MatrixKernels<float> of_words = matrices;
    of_words.multiply = as == Element::Bf16 ? kernels.multiply_bf16 : kernels.multiply_bytes;
    runtime::multiply(of_words, sizes, a, b, addend, out, prefetches);
  }
};

}  // namespace graphopt::runtime
