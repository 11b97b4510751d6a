// One thread's part of a matrix product, in blocks that fit its caches. While it multiplies one
// block it prefetches the next, so that cold operands cost little more than warm ones.
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <tuple>
#include <utility>

#include "runtime/support/matrix.h"
#include "runtime/work.h"

namespace graphopt::runtime {

// out = a b + addend. The rows of the last two are contiguous, and the addend is optional.
template <typename T>
struct ProductBox {
  ProductSizes sizes;
  Matrix<const T> a;
  Matrix<const T> b;
  Matrix<const T> addend;
  Matrix<T> out;
  const T* next_a = nullptr;  // of a box of the same shape that is likely to follow, like the next
  const T* next_b = nullptr;
  Panels<T> packed_b;  // optional: all of `b`, ready to use
};

template <typename T>
class BlockedProduct {
 public:
  // Plans for boxes with these strides and at most these sizes, whose data it does not read.
  // `whole_vectors` says that a row of `b` never ends inside a vector.
  BlockedProduct(const ProductBox<T>& largest, bool whole_vectors, bool is_batched, int threads,
                 ScratchLayout& scratch) {
    constexpr int64_t element = sizeof(T);
    constexpr int64_t strip_bytes = 1024;  // of each row of `a`, for the first-level cache
    constexpr int64_t near_bytes = 512;    // longer strides crowd into few cache sets
    const int64_t cache = core_cache_bytes() / element;
    const ProductSizes box = largest.sizes;

    packs_a_ =
        largest.a.column_stride * element > 2 * near_bytes && box.columns > kernels_.panel_width;
    packs_b_ = largest.b.column_stride != 1 || !whole_vectors ||
               (largest.b.row_stride * element > near_bytes && box.rows > tile_height);

    // The second-level cache holds a packed block of `b`, the next one, and the streaming rest.
    block_.depth = even_block(box.depth, strip_bytes / element, kernels_.lanes);
    block_.columns = even_block(box.columns, cache / 4 / block_.depth, kernels_.panel_width);
    block_.rows = even_block(box.rows, cache / 16 / block_.depth, 4 * tile_height);
    prefetches_ = (is_batched && box.depth >= prefetch_interval) || box.rows > block_.rows ||
                  box.columns > block_.columns || box.depth > block_.depth;
    if (packs_a_) a_memory_ = scratch.reserve<T>(block_.depth * packed_a_stride(), threads);
    if (packs_b_) b_memory_ = scratch.reserve<T>(block_.depth * block_.columns, threads);
  }

  // Calls finish(rows, columns) on each part of the result once that is complete.
  template <typename Finish>
  void run(const ProductBox<T>& box, std::byte* scratch, int worker, const Finish& finish) const {
    // A single row would use each packed element only once.
    if (box.sizes.rows == 1 && box.packed_b.data == nullptr && box.a.column_stride == 1 &&
        box.b.row_stride == 1 && box.sizes.depth >= kernels_.lanes) {
      kernels_.dot_rows({box.a.data}, box.b.transposed().rows(), box.addend.data, box.out.data,
                        box.sizes.columns, box.sizes.depth);
      return finish({0, 1}, {0, box.sizes.columns});
    }
    std::array<Prefetch, 2> prefetches;
    auto& [a_prefetch, b_prefetch] = prefetches;
    T* b_memory = b_memory_.in(scratch, worker);
    for (Position at; at.column < box.sizes.columns; at = next_block(box, at)) {
      const ProductSizes sizes = sizes_at(box, at);
      const Matrix<const T> strips = strips_at(box, at, a_memory_.in(scratch, worker));
      const Matrix<const T> addend = at.depth > 0 ? box.out : box.addend;
      a_prefetch = during(sizes, prefetch_a(box, next_block(box, at)));

      // Outside a batch nothing prefetches the first block of `b`, so each panel does for the next.
      const bool is_first = at.row == 0 && at.depth == 0 && at.column == 0;
      const int64_t step =
          is_first && prefetches_ && box.next_b == nullptr ? kernels_.panel_width : sizes.columns;
      for (int64_t first = 0; first < sizes.columns; first += step) {
        const ProductSizes piece{sizes.rows, std::min(step, sizes.columns - first), sizes.depth};
        const int64_t column = at.column + first;
        const Panels<T> panels = panels_at(box, at, first, piece.columns, b_memory);
        if (const int64_t left = sizes.columns - first - step; left > 0) {
          b_prefetch = during(
              piece, prefetch_b(box, {0, 0, column + step}, sizes.depth, std::min(step, left)));
        } else if (at.row == 0) {
          b_prefetch = during({box.sizes.rows, sizes.columns, sizes.depth},
                              prefetch_b(box, next_b_block(box, at)));
        }
        multiply(kernels_, piece, strips, panels,
                 addend.data != nullptr ? addend.from(at.row, column).rows() : Rows<const T>{},
                 box.out.from(at.row, column).rows(),
                 std::span(prefetches).first(prefetches_ ? prefetches.size() : 0));
      }
      if (at.depth + block_.depth >= box.sizes.depth)
        finish({at.row, at.row + sizes.rows}, {at.column, at.column + sizes.columns});
    }
  }

 private:
  // Blocks are visited down the rows, then along the summed axis, then across the columns.
  struct Position {
    int64_t row = 0;
    int64_t depth = 0;
    int64_t column = 0;
  };

  [[nodiscard]] Position next_b_block(const ProductBox<T>& box, Position at) const {
    if (at.depth + block_.depth < box.sizes.depth) return {0, at.depth + block_.depth, at.column};
    return {0, 0, at.column + block_.columns};
  }

  [[nodiscard]] Position next_block(const ProductBox<T>& box, Position at) const {
    if (at.row + block_.rows < box.sizes.rows) return {at.row + block_.rows, at.depth, at.column};
    return next_b_block(box, at);
  }

  [[nodiscard]] ProductSizes sizes_at(const ProductBox<T>& box, Position at) const {
    return {std::min(block_.rows, box.sizes.rows - at.row),
            std::min(block_.columns, box.sizes.columns - at.column),
            std::min(block_.depth, box.sizes.depth - at.depth)};
  }

  // Past the last block comes the first of the next box.
  [[nodiscard]] Prefetch prefetch_a(const ProductBox<T>& box, Position at) const {
    Matrix<const T> a = box.a;
    if (at.column >= box.sizes.columns) std::tie(a.data, at) = std::pair(box.next_a, Position{});
    if (a.data == nullptr) return {};
    const ProductSizes sizes = sizes_at(box, at);
    return prefetch_of(a.from(at.row, at.depth), sizes.rows, sizes.depth);
  }

  [[nodiscard]] Prefetch prefetch_b(ProductBox<T> box, Position at) const {
    if (at.column >= box.sizes.columns)
      std::tie(box.b.data, at) = std::pair(box.next_b, Position{});
    if (box.b.data == nullptr) return {};
    const ProductSizes sizes = sizes_at(box, at);
    return prefetch_b(box, at, sizes.depth, sizes.columns);
  }

  [[nodiscard]] Prefetch prefetch_b(const ProductBox<T>& box, Position at, int64_t depth,
                                    int64_t columns) const {
    if (box.packed_b.data == nullptr)
      return prefetch_of(box.b.from(at.depth, at.column), depth, columns);
    const Panels<T> panels = box.packed_b.from(kernels_, at.depth, at.column);
    return prefetch_of<T>({panels.data, panels.panel_stride},
                          ceil_div(columns, kernels_.panel_width), depth * panels.row_stride);
  }

  [[nodiscard]] Prefetch during(ProductSizes work, Prefetch prefetch) const {
    if (prefetch.rows_left == 0) return prefetch;
    return paced(kernels_, prefetch, work.rows, work.columns,
                 ceil_div(work.depth, prefetch_interval));
  }

  // An odd number of cache lines, so that a strip spreads over all cache sets.
  [[nodiscard]] int64_t packed_a_stride() const {
    constexpr int64_t line = cache_line / sizeof(T);
    return (ceil_div(block_.rows, line) | 1) * line;
  }

  Matrix<const T> strips_at(const ProductBox<T>& box, Position at, T* memory) const {
    const Matrix<const T> block = box.a.from(at.row, at.depth);
    if (!packs_a_) return block;
    const ProductSizes sizes = sizes_at(box, at);
    const Matrix<T> packed{memory, packed_a_stride()};
    gather(kernels_, block.transposed(), packed.rows(), sizes.depth, sizes.rows, Padding::Zeros);
    return packed.transposed();
  }

  // Some columns of a block. The first block of rows packs them, and later ones find them packed.
  Panels<T> panels_at(const ProductBox<T>& box, Position at, int64_t first, int64_t count,
                      T* memory) const {
    if (box.packed_b.data != nullptr)
      return box.packed_b.from(kernels_, at.depth, at.column + first);
    const Matrix<const T> piece = box.b.from(at.depth, at.column + first);
    if (!packs_b_) return {piece.data, piece.row_stride, kernels_.panel_width};
    const ProductSizes sizes = sizes_at(box, at);
    const int64_t width = packed_width(kernels_, sizes.columns);
    memory += first * sizes.depth;
    if (at.row == 0) pack_panels(kernels_, piece, sizes.depth, count, width, memory);
    return {memory, width, width * sizes.depth};
  }

  MatrixKernels<T> kernels_ = best_kernels<MatrixKernels<T>>();
  ProductSizes block_;
  bool packs_a_;
  bool packs_b_;
  bool prefetches_;
  ScratchArray<T> a_memory_;
  ScratchArray<T> b_memory_;
};

}  // namespace graphopt::runtime
