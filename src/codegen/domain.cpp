#include "codegen/domain.h"

#include <algorithm>

#include "support/format.h"

namespace graphopt {
namespace {

bool divides(const Sym& divisor, const Sym& value) {
  return always(less(0, divisor)) && mod(value, divisor) == 0;
}

// Whether `index` depends on the two axes only through outer*extent + inner.
bool treats_as_one(const Sym& index, const Atom& outer, const Atom& inner) {
  const auto along_inner = as_linear(index, inner);
  const auto along_outer = along_inner ? as_linear(along_inner->rest, outer) : std::nullopt;
  if (!along_outer || along_outer->slope != along_inner->slope * inner.lhs) return false;
  return std::ranges::none_of(
      std::array{along_inner->slope, along_outer->rest},
      [&](const Sym& part) { return part.contains(outer) || part.contains(inner); });
}

}  // namespace

std::optional<Shape> common_refinement(const Shape& a, const Shape& b) {
  Shape left = a;
  Shape right = b;
  Shape refined;
  while (!left.empty() && !right.empty()) {
    if (left.back() != right.back() && !divides(left.back(), right.back())) std::swap(left, right);
    if (left.back() != right.back() && !divides(left.back(), right.back())) return std::nullopt;
    refined.push_back(left.back());
    right.back() = floordiv(right.back(), left.back());
    left.pop_back();
    if (right.back() == 1) right.pop_back();
  }
  if (!left.empty() || !right.empty()) return std::nullopt;
  std::ranges::reverse(refined);
  return refined;
}

std::vector<Sym> axes_within(const Shape& coarse, const Shape& fine) {
  const std::vector<Sym> variables = axes(fine);
  std::vector<Sym> grouped;
  size_t next = 0;
  for (const Sym& extent : coarse) {
    Sym position;
    for (Sym covered = 1; covered != extent; ++next) {
      invariant(next < fine.size(), "that the finer axes refine the coarser");
      position = position * fine[next] + variables[next];
      covered = covered * fine[next];
    }
    grouped.push_back(position);
  }
  return grouped;
}

void coalesce_axes(Kernel& kernel) {
  std::vector<Sym> indices;
  kernel.for_each_node([&](const ExprNode& node) {
    for_each_sym(node, [&](const Sym& sym) { indices.push_back(sym); });
  });
  const std::vector<Sym> old = axes(kernel.extents);
  Shape extents;
  std::vector<size_t> innermost;  // the old axis that carries each new one
  std::optional<size_t> split;
  for (size_t axis = 0; axis <= old.size(); ++axis) {
    if (axis == kernel.split) split = extents.size();
    if (axis == old.size()) break;
    const bool merges =
        axis > 0 && axis != kernel.split && std::ranges::all_of(indices, [&](const Sym& index) {
          return treats_as_one(index, *old[axis - 1].atom(), *old[axis].atom());
        });
    if (merges) {
      extents.back() = extents.back() * kernel.extents[axis];
      innermost.back() = axis;
    } else {
      extents.push_back(kernel.extents[axis]);
      innermost.push_back(axis);
    }
  }
  if (extents.size() == old.size()) return;
  std::vector<Sym> replacement(old.size());
  const std::vector<Sym> merged = axes(extents);
  for (size_t axis = 0; axis < merged.size(); ++axis) replacement[innermost[axis]] = merged[axis];
  kernel.split = split;
  kernel.reindex(extents, replacement);
}

}  // namespace graphopt
