#include "codegen/transposes.h"

#include <algorithm>

namespace graphopt {

std::optional<Sym> stride_across(const Kernel& kernel, const ExprNode& load, size_t axis) {
  constexpr int64_t kShortest = 8;
  constexpr int64_t kLongestRow = 1 << 14;
  const Shape& extents = kernel.extents;
  if (load.kind != ExprNode::Kind::Load || !load.operands.empty() || !is_true(load.guard) ||
      axis + 1 >= extents.size() || extents[axis].example() < kShortest ||
      extents.back().example() < kShortest ||
      std::ranges::count(kernel.members, load.id, &Member::buffer) > 0) {
    return std::nullopt;
  }
  if (kernel.split &&
      (*kernel.split + 1 != extents.size() || extents.back().example() > kLongestRow))
    return std::nullopt;
  const std::vector<Sym> variables = axes(extents);
  const Atom& down = *variables[axis].atom();
  const Atom& across = *variables.back().atom();
  const auto in_row = as_linear(load.index, across);
  const auto in_column = in_row ? as_linear(in_row->rest, down) : std::nullopt;
  if (!in_column || in_column->slope != 1 || has_variables(in_row->slope) ||
      in_row->slope.example() < kShortest || in_column->rest.contains(down) ||
      in_column->rest.contains(across)) {
    return std::nullopt;
  }
  return in_row->slope;
}

bool turn_towards_transposes(Kernel& kernel) {
  std::optional<size_t> found;
  kernel.for_each_node([&](const ExprNode& node) {
    for (size_t axis = 0; axis < kernel.extents.size() && !found; ++axis) {
      if (stride_across(kernel, node, axis)) found = axis;
    }
  });
  if (!found) return false;
  const size_t last_row_axis = kernel.extents.size() - 2;
  Shape extents = kernel.extents;
  std::swap(extents[*found], extents[last_row_axis]);
  std::vector<Sym> old_axes = axes(extents);
  std::swap(old_axes[*found], old_axes[last_row_axis]);
  kernel.reindex(extents, old_axes);
  return true;
}

}  // namespace graphopt
