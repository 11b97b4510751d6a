#include "loops/access.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

namespace graphopt {
namespace {

// One AVX2 vector of f32. A shorter innermost loop would run as nothing but a masked tail.
constexpr int64_t kShortestVectorLoop = 8;

// How far the address moves per step along each dim, on average at the example sizes.
std::vector<double> example_strides(const Sym& address, const Shape& sizes) {
  std::vector<double> strides(sizes.size());
  const int64_t origin = address.example();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const int64_t last = sizes[dim].example() - 1;
    if (last < 1) continue;
    std::vector<Sym> corner(sizes.size());
    corner[dim] = last;
    const int64_t distance = std::abs(substitute_axes(address, corner).example() - origin);
    strides[dim] = static_cast<double>(distance) / static_cast<double>(last);
  }
  return strides;
}

bool moves_along_every_dim(const std::vector<double>& strides, const Shape& sizes) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (strides[dim] == 0 && sizes[dim].example() > 1) return false;
  }
  return true;
}

// If splitting `axis` into an outer and an inner axis would remove the division `quotient`, the
// extent of the inner one.
std::optional<Sym> split_factor(const Atom& quotient, const Sym& axis, const Sym& extent) {
  if (axis.atom() == nullptr || has_variables(quotient.rhs)) return std::nullopt;
  const auto linear = as_linear(quotient.lhs, *axis.atom());
  if (!linear || has_variables(linear->slope) || !always(less(0, linear->slope)) ||
      mod(quotient.rhs, linear->slope) != 0) {
    return std::nullopt;
  }
  Sym factor = floordiv(quotient.rhs, linear->slope);
  if (factor == 1 || factor == extent || !always(less(0, factor)) || mod(extent, factor) != 0) {
    return std::nullopt;
  }
  return factor;
}

bool split_one_axis(Computation& computation) {
  const Shape& extents = computation.extents;
  const std::vector<Sym> variables = axes(extents);
  std::optional<std::pair<size_t, Sym>> choice;
  const auto consider = [&](const Atom& atom) {
    if (atom.kind != Atom::Kind::FloorDiv) return;
    for (size_t axis = 0; axis < extents.size() && !choice; ++axis) {
      const auto factor = split_factor(atom, variables[axis], extents[axis]);
      if (factor && (axis + 1 < extents.size() || factor->example() >= kShortestVectorLoop)) {
        choice.emplace(axis, *factor);
      }
    }
  };
  computation.for_each_node([&](const ExprNode& node) {
    for_each_sym(node, [&](const Sym& sym) { sym.visit(consider); });
  });
  if (!choice) return false;

  const auto& [axis, factor] = *choice;
  const auto at = static_cast<std::ptrdiff_t>(axis);
  Shape finer = extents;
  finer[axis] = floordiv(extents[axis], factor);
  finer.insert(finer.begin() + at + 1, factor);
  std::vector<Sym> old_axes = axes(finer);
  old_axes[axis] = old_axes[axis] * factor + old_axes[axis + 1];
  old_axes.erase(old_axes.begin() + at + 1);
  if (computation.split > axis) ++computation.split;
  computation.reindex(std::move(finer), old_axes);
  return true;
}

}  // namespace

ElementCost cost_of(const Expr& element, const Shape& sizes) {
  const int random_cost = info(Primitive::Draw).cost;  // Both run Threefry.
  constexpr int kCheckCost = 4;  // to wrap a negative index, compare it with both ends, and branch
  ElementCost cost;
  std::set<std::pair<int, Sym>> loads;
  for_each_node(element, [&](const ExprNode& node) {
    ++cost.nodes;
    if (node.kind == ExprNode::Kind::Apply) cost.arithmetic += info(node.primitive).cost;
    if (node.kind == ExprNode::Kind::Random) cost.arithmetic += random_cost;
    if (node.kind == ExprNode::Kind::Bind) cost.arithmetic += kCheckCost;
    if (node.kind == ExprNode::Kind::Cast && !is_narrow(node.operands[0]->dtype)) ++cost.arithmetic;
    if (node.kind == ExprNode::Kind::Load && loads.emplace(node.id, node.index).second &&
        (!node.operands.empty() ||
         moves_along_every_dim(example_strides(node.index, sizes), sizes))) {
      ++cost.streams;
    }
  });
  return cost;
}

std::optional<Strided> as_strided_load(const Expr& element, const Shape& sizes) {
  if (element->kind != ExprNode::Kind::Load || !is_true(element->guard)) return std::nullopt;
  Strided tensor{element->id, contiguous_type(element->dtype, sizes)};
  Sym rest = element->index;
  const std::vector<Sym> variables = axes(sizes);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (variables[dim].atom() == nullptr) continue;
    const auto linear = as_linear(rest, *variables[dim].atom());
    if (!linear || has_variables(linear->slope) || linear->slope.example() < 0) return std::nullopt;
    tensor.type.strides[dim] = linear->slope;
    rest = linear->rest;
  }
  if (has_variables(rest)) return std::nullopt;
  tensor.type.offset = rest;
  return tensor;
}

DimOrder preferred_order(const Expr& element, const Shape& sizes, const DimOrder& fallback) {
  std::map<DimOrder, int> votes = {{fallback, 0}};
  for_each_node(element, [&](const ExprNode& node) {
    if (node.kind != ExprNode::Kind::Load) return;
    const std::vector<double> strides = example_strides(node.index, sizes);
    if (!moves_along_every_dim(strides, sizes)) {
      // A broadcast load has no vote. One whose index comes from the data, as in upsampling, votes
      // for making its contiguous dim the innermost.
      const auto unit = std::ranges::find(strides, 1.0);
      if (node.operands.empty() || unit == strides.end() ||
          sizes[unit - strides.begin()].example() < kShortestVectorLoop)
        return;
      DimOrder order = fallback;
      std::ranges::stable_partition(order, [&](int dim) { return dim != unit - strides.begin(); });
      votes[order] += byte_size(node.dtype);
      return;
    }
    // Dims of size 1 stay where `fallback` has them, so that equivalent orders pool their votes.
    DimOrder moving = fallback;
    std::erase_if(moving, [&](int dim) { return strides[dim] == 0; });
    std::ranges::stable_sort(moving, std::greater(), [&](int dim) { return strides[dim]; });
    DimOrder order = fallback;
    auto next = moving.begin();
    for (int& dim : order) {
      if (strides[dim] != 0) dim = *next++;
    }
    votes[order] += byte_size(node.dtype);
  });
  const auto winner = std::ranges::max_element(votes, {}, &decltype(votes)::value_type::second);
  return winner->second > votes[fallback] ? winner->first : fallback;
}

Sym storage_span(const TensorType& type) {
  if (is_dense(type)) return type.numel();
  Sym span = 1;
  for (int dim = 0; dim < type.rank(); ++dim)
    span = span + (type.sizes[dim] - 1) * type.strides[dim];
  return max(span, 0);
}

bool may_overlap(const TensorType& type) {
  int64_t reach = 1;
  for (const int dim : std::views::reverse(memory_order(type.sizes, type.strides))) {
    const int64_t steps = type.sizes[dim].example() - 1;
    if (steps > 0 && type.strides[dim].example() < reach) return type.numel().example() != 0;
    reach += std::max<int64_t>(steps, 0) * type.strides[dim].example();
  }
  return false;
}

void split_divided_axes(Computation& computation) {
  // Each split adds a loop. This only bounds the time and the depth for pathological indices; a
  // division that is left over is still computed correctly.
  constexpr int kMostSplits = 8;
  for (int splits = 0; splits < kMostSplits && split_one_axis(computation); ++splits) {
  }
}

}  // namespace graphopt
