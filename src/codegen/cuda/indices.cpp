#include "codegen/cuda/indices.h"

#include <algorithm>
#include <map>

#include "graphopt/error.h"
#include "loops/magnitudes.h"

namespace graphopt::cuda {
namespace {

// For any values of the variables.
bool is_multiple(const Sym& value, int width, Shape& remainders) {
  std::map<Sym, Sym> coefficients = {{1, value.constant_term()}};
  for (const Term& term : value.terms()) {
    Sym moving = 1;
    Sym fixed = term.coefficient;
    for (const AtomRef& atom : term.factors) {
      Sym& part = has_variables(Sym(atom)) ? moving : fixed;
      part = part * Sym(atom);
    }
    coefficients[moving] = coefficients[moving] + fixed;
  }
  for (const auto& [moving, coefficient] : coefficients)
    remainders.push_back(mod(coefficient, width));
  return std::ranges::all_of(remainders, [](const Sym& rest) { return rest.example() == 0; });
}

bool changes_only_between_packs(const Condition& condition, const Atom& axis, int width,
                                Shape& remainders) {
  if (condition.kind >= Condition::Kind::And) {
    return std::ranges::all_of(condition.parts, [&](const Condition& part) {
      return changes_only_between_packs(part, axis, width, remainders);
    });
  }
  const Sym difference = condition.lhs - condition.rhs;
  if (!difference.contains(axis)) return true;
  const auto linear = as_linear(difference, axis);
  if (condition.kind < Condition::Kind::Less || !linear || linear->rest.contains(axis))
    return false;
  const Sym rest = linear->rest - (condition.kind == Condition::Kind::LessEqual ? 1 : 0);
  return (linear->slope == 1 && is_multiple(rest, width, remainders)) ||
         (linear->slope == -1 && is_multiple(rest + 1, width, remainders));
}

}  // namespace

bool can_pack(const ExprNode& access, const Atom& axis, int width, Shape& remainders) {
  const auto linear = as_linear(access.index, axis);
  Shape own;
  if (!linear || linear->slope != 1 || linear->rest.contains(axis) ||
      !is_multiple(linear->rest, width, own) ||
      !changes_only_between_packs(access.guard, axis, width, own))
    return false;
  remainders.insert(remainders.end(), own.begin(), own.end());
  return true;
}

Sym excess_over_32_bits(const Kernel& kernel) try {
  // Half of the range, since the threads past the end count a little further.
  constexpr int64_t kLimit = int64_t{1} << 30;
  Magnitudes magnitudes;
  magnitudes.of(product(kernel.extents));
  for (const Sym& extent : kernel.extents) magnitudes.of(extent);
  kernel.for_each_node([&](const ExprNode& node) {
    // A constant that is data keeps its own type.
    if (node.kind != ExprNode::Kind::Integer || !node.index.is_constant())
      magnitudes.of(node.index);
    magnitudes.add(node.guard);
  });
  Sym excess;
  for (const Sym& bound : magnitudes.all) excess = excess + floordiv(bound, kLimit);
  static_cast<void>(excess.example());
  return excess;
} catch (const InputError&) {
  return 1;  // A bound is beyond even 64 bits.
}

}  // namespace graphopt::cuda
