#include "loops/quantized_weights.h"

#include <algorithm>
#include <numeric>

#include "loops/access.h"

namespace graphopt {
namespace {

using Kind = ExprNode::Kind;

// A word of the narrowest codes must not straddle two groups.
constexpr int64_t kSmallestGroup = 8;

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }

// Whether it masks a wider integer down to a byte or less.
bool is_bit_field(const Expr& e) {
  if (e->kind != Kind::Apply || e->primitive != Primitive::And) return false;
  return std::ranges::any_of(e->operands, [](Expr mask) {
    while (mask->kind == Kind::Cast) mask = mask->operands[0];
    return mask->kind == Kind::Integer &&
           always(less_equal(0, mask->index) && less(mask->index, 256));
  });
}

class Matcher {
 public:
  explicit Matcher(const Shape& sizes) : rows_(sizes[0].example()), axes_(axes(sizes)) {}

  [[nodiscard]] std::optional<QuantizedWeights> match(const Expr& e) const {
    if (is_byte(e->dtype)) return QuantizedWeights{.codes = e, .group = rows_};
    if (is_bit_field(e)) return QuantizedWeights{.codes = cast(e, DType::U8), .group = rows_};
    // Integers of 32 bits hold any difference of codes. A cast to one truncates.
    const bool is_exact = e->dtype == DType::I32 || e->dtype == DType::I64;
    if (!is_exact && e->dtype != DType::F32 && !is_half(e->dtype)) return std::nullopt;
    if (e->kind == Kind::Cast && !(is_exact && is_float(e->operands[0]->dtype)))
      return match(e->operands[0]);
    if (e->kind != Kind::Apply || e->operands.size() != 2) return std::nullopt;
    const Primitive op = e->primitive;
    const bool commutes = op == Primitive::Add || op == Primitive::Multiply;
    if (is_exact ? op != Primitive::Add && op != Primitive::Subtract
                 : !commutes && op != Primitive::Subtract && op != Primitive::Divide)
      return std::nullopt;
    for (size_t side = 0; side < (commutes ? 2 : 1); ++side) {
      const Expr& other = e->operands[1 - side];
      const int64_t group = group_of(other);
      std::optional<QuantizedWeights> inner = group > 0 ? match(e->operands[side]) : std::nullopt;
      if (!inner) continue;
      inner->group = std::gcd(inner->group, group);
      extend(*inner, op, cast(other, DType::F32));
      return inner;
    }
    return std::nullopt;
  }

 private:
  static void extend(QuantizedWeights& weights, Primitive op, const Expr& operand) {
    const auto plus = [](const Expr& sum, const Expr& term) { return sum ? sum + term : term; };
    if (op == Primitive::Multiply || op == Primitive::Divide) {
      const Expr factor = op == Primitive::Divide ? 1.0 / operand : operand;
      weights.scale = weights.scale ? weights.scale * factor : factor;
      if (weights.offset) weights.offset = weights.offset * factor;
    } else if (weights.scale) {
      weights.offset = plus(weights.offset, op == Primitive::Add ? operand : -operand);
    } else {
      weights.zero = plus(weights.zero, op == Primitive::Add ? -operand : operand);
    }
  }

  static bool mentions(const Expr& e, const Atom& variable) {
    bool found = false;
    for_each_node(e, [&](const ExprNode& node) {
      for_each_sym(node, [&](const Sym& index) { found = found || index.contains(variable); });
    });
    return found;
  }

  // The number of rows that have the same value, or 0 if that is no usable group.
  [[nodiscard]] int64_t group_of(const Expr& e) const {
    const Atom& row = *axes_[0].atom();
    int64_t group = rows_;
    for_each_node(e, [&](const ExprNode& node) {
      for_each_sym(node, [&](const Sym& index) {
        index.visit([&](const Atom& atom) {
          if (atom.kind == Atom::Kind::FloorDiv && atom.lhs.contains(row))
            group = std::gcd(group, atom.rhs.example());
        });
      });
    });
    if (group == rows_) return mentions(e, row) ? 0 : rows_;
    if (group % kSmallestGroup != 0) return 0;
    const Sym within = Sym::variable(2, group);
    const Sym split = (Sym::variable(0, rows_ / group) * group) + within;
    return mentions(substitute_axes(e, {split, axes_[1]}), *within.atom()) ? 0 : group;
  }

  int64_t rows_;
  std::vector<Sym> axes_;
};

}  // namespace

std::optional<QuantizedWeights> as_quantized(const Expr& element, const Shape& sizes) {
  if (!sizes[0].is_constant() || !sizes[1].is_constant() || sizes[0].example() < 2 ||
      sizes[1].example() < 2 || can_fail(element))
    return std::nullopt;
  if (element->kind == Kind::Cast && element->dtype == DType::F32) {
    const Expr& narrow = element->operands[0];
    if (is_half(narrow->dtype) && as_strided_load(narrow, sizes))
      return QuantizedWeights{.codes = narrow, .group = sizes[0].example()};
  }
  std::optional<QuantizedWeights> found = Matcher(sizes).match(element);
  if (found && found->group != sizes[0].example() && found->group % kSmallestGroup != 0)
    return std::nullopt;
  return found;
}

}  // namespace graphopt
