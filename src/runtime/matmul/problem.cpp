#include "runtime/matmul/problem.h"

#include <limits>
#include <stdexcept>

#include "runtime/support/precision.h"

namespace graphopt::runtime {

Layout::Layout(const Operand& tensor)
    : present(tensor.present), dtype(tensor.dtype), slot(tensor.slot), is_frozen(tensor.is_frozen) {
  if (!present) return;
  const size_t rank = tensor.sizes.size();
  const auto stride = [&](size_t dim) { return tensor.sizes[dim] > 1 ? tensor.strides[dim] : 1; };
  batch_stride = rank == 3 ? tensor.strides[0] : 0;
  row_stride = stride(rank - 2);
  column_stride = stride(rank - 1);
}

Problem::Problem(const Routines::Matmul& matmul, bool may_transpose)
    : a(matmul.a), b(matmul.b), addend(matmul.addend), out(matmul.out) {
  const std::vector<int64_t>& shape = matmul.out.sizes;
  if (shape.size() == 3) batch = shape[0];
  sizes = {shape[shape.size() - 2], shape.back(), matmul.a.sizes.back()};
  // Vectors run along rows, so a single column is better computed as a single row. Integers are the
  // exception, since their instruction treats its two factors differently.
  const bool has_one_column = sizes.columns == 1 && matmul.out.dtype.code != kDLInt;
  is_transposed =
      may_transpose && out.row_stride == 1 && (out.column_stride != 1 || has_one_column);
  if (is_transposed) {
    std::swap(a, b);
    std::swap(sizes.rows, sizes.columns);
    for (Layout* layout : {&a, &b, &addend, &out})
      std::swap(layout->row_stride, layout->column_stride);
  }
  if (is_empty(matmul.out)) {
    batch = 0;
  } else if (out.column_stride != 1) {
    throw std::invalid_argument("a matrix product's result must be dense");
  }
}

double Problem::work() const {
  const auto [rows, columns, depth] = sizes;
  const int64_t moved = (rows * depth) + (depth * columns) + (rows * columns);
  return static_cast<double>(batch) *
         static_cast<double>((rows * columns * depth) + (moved * move_cost));
}

// Costs are in multiply-adds. Cutting the summed axis adds a second pass, and a wait for all
// threads before it.
Boxes::Boxes(const Problem& problem, int threads, ProductSizes units, int64_t speed)
    : sizes_(problem.sizes), units_(units) {
  constexpr int64_t barrier_cost = 100'000;  // a microsecond or two
  const int64_t count = parts_to_balance(problem.batch, threads);
  const int64_t a_cost = problem.a.column_stride == 1 ? move_cost * 3 / 4 : move_cost;
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t depth = 1; depth <= (units.depth == 0 ? 1 : count); ++depth) {
    for (int64_t columns = 1; columns * depth <= count; ++columns) {
      const ProductSizes parts{count / (columns * depth), columns, depth};
      const ProductSizes box = largest_for(parts);
      // A last panel of one vector runs at half the rate.
      const int64_t idle = box.columns % (4 * units.columns) == units.columns
                               ? std::min<int64_t>(units.columns, 16)
                               : 0;
      const int64_t area = box.rows * (box.columns + idle);
      const int64_t cost =
          (box.depth * ((area / speed) + (box.rows * a_cost) + (box.columns * move_cost))) +
          (depth > 1 ? (area * 3 * move_cost) + barrier_cost : 0);
      if (cost < least) {
        least = cost;
        parts_ = parts;
      }
    }
  }
}

ProductSizes Boxes::largest_for(ProductSizes parts) const {
  return {ceil_div(sizes_.rows, parts.rows),
          round_up(ceil_div(sizes_.columns, parts.columns), units_.columns),
          round_up(ceil_div(sizes_.depth, parts.depth), std::max<int64_t>(units_.depth, 1))};
}

Box Boxes::operator[](int64_t task) const {
  const int64_t depth_part = task % parts_.depth;
  const int64_t tile = task % per_matrix() / parts_.depth;
  return {task / per_matrix(), depth_part, share(sizes_.rows, tile / parts_.columns, parts_.rows),
          share(sizes_.columns, tile % parts_.columns, parts_.columns, units_.columns),
          share(sizes_.depth, depth_part, parts_.depth, units_.depth)};
}

}  // namespace graphopt::runtime
