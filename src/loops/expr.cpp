#include "loops/expr.h"

#include <array>
#include <cmath>
#include <memory_resource>
#include <unordered_map>
#include <unordered_set>

#include "support/format.h"

namespace graphopt {
namespace {

using Kind = ExprNode::Kind;

// These primitives have no vector form, so each lane is computed alone. The cost only has to be
// high enough that they are stored and never recomputed.
constexpr int kLibraryCall = 200;
constexpr auto kPrimitives = std::to_array<PrimitiveInfo>({
    {"add", 1},
    {"subtract", 1},
    {"multiply", 1},
    {"divide", 4},
    {"bit_and", 1},
    {"bit_or", 1},
    {"bit_xor", 1},
    {"negate", 1},
    {"bit_not", 1},
    {"equal", 1},
    {"not_equal", 1},
    {"less", 1},
    {"less_equal", 1},
    {"select", 1},
    {"min", 2},
    {"max", 2},
    {"abs", 1},
    {"copysign", 2},
    {"shift_left", 3},
    {"shift_right", 3},
    {"trunc_divide", kLibraryCall},
    {"floor_divide", kLibraryCall},
    {"remainder", kLibraryCall},
    {"fmod", kLibraryCall},
    {"pow", kLibraryCall},
    {"floor", 4},
    {"ceil", 4},
    {"trunc", 4},
    {"round", 4},
    {"sqrt", 6},
    {"exp", 20},
    {"expm1", 20},
    {"log", 30},
    {"log1p", 36},
    {"tanh", 28},
    {"erf", 40},
    {"sin", 30},
    {"cos", 30},
    {"tan", kLibraryCall},
    {"asin", kLibraryCall},
    {"acos", kLibraryCall},
    {"atan", kLibraryCall},
    {"atan2", kLibraryCall},
    {"sinh", kLibraryCall},
    {"cosh", kLibraryCall},
    {"asinh", kLibraryCall},
    {"acosh", kLibraryCall},
    {"atanh", kLibraryCall},
    {"erfc", kLibraryCall},
    {"draw", 70},
    {"quick_draw", 20},
});
static_assert(kPrimitives.size() == static_cast<size_t>(Primitive::QuickDraw) + 1);

bool is_comparison(Primitive primitive) {
  return primitive >= Primitive::Equal && primitive <= Primitive::LessEqual;
}

Expr truth(bool value) {
  return Expr(
      {.kind = Kind::Holds, .dtype = DType::Bool, .guard = value ? Condition() : !Condition()});
}

std::optional<bool> known_truth(const Expr& value) {
  if (value->kind != Kind::Holds || !value->guard.parts.empty()) return std::nullopt;
  if (is_true(value->guard) || is_false(value->guard)) return is_true(value->guard);
  return std::nullopt;
}

bool is_real(const Expr& value, double number) {
  return value->kind == Kind::Real && value->real == Real(number);
}

bool is_index(const Expr& value) {
  return value->kind == Kind::Integer && value->dtype == DType::I64;
}

// Comparing two indices is cheaper, and often decided, as a condition on the loop variables.
std::optional<Expr> compare_indices(const ExprNode& node) {
  const Expr& a = node.operands[0];
  const Expr& b = node.operands[1];
  if (!is_index(a) || !is_index(b)) return std::nullopt;
  const auto kind = static_cast<Condition::Kind>(static_cast<int>(node.primitive) -
                                                 static_cast<int>(Primitive::Equal));
  // Proving a condition subtracts its sides, which a constant near the ends of i64 would overflow.
  constexpr int64_t kFarFromOverflow = int64_t{1} << 48;
  for (const Expr& side : node.operands) {
    const int64_t offset = side->index.constant_term();
    if (offset > kFarFromOverflow || offset < -kFarFromOverflow) return std::nullopt;
  }
  std::vector<Expr> binds = a->operands;
  binds.insert(binds.end(), b->operands.begin(), b->operands.end());
  return make_expr({.kind = Kind::Holds,
                    .dtype = DType::Bool,
                    .operands = std::move(binds),
                    .guard = {kind, a->index, b->index, {}}});
}

// Folds only identities that are exact for every operand, NaN and both zeros included.
std::optional<Expr> fold_apply(const ExprNode& node) {
  const std::vector<Expr>& operands = node.operands;
  if (is_comparison(node.primitive)) return compare_indices(node);
  switch (node.primitive) {
    case Primitive::Select:
      if (const auto known = known_truth(operands[0])) return operands[*known ? 1 : 2];
      break;
    case Primitive::And:
    case Primitive::Or:
      for (const int side : {0, 1}) {
        if (const auto known = known_truth(operands[side])) {
          return operands[*known == (node.primitive == Primitive::And) ? 1 - side : side];
        }
      }
      break;
    case Primitive::Multiply:
      if (is_real(operands[0], 1)) return operands[1];
      [[fallthrough]];
    case Primitive::Divide:
      if (is_real(operands[1], 1)) return operands[0];
      break;
    default:
      break;
  }
  return std::nullopt;
}

}  // namespace

const PrimitiveInfo& info(Primitive primitive) {
  return kPrimitives[static_cast<size_t>(primitive)];
}

Expr::Expr(ExprNode node) : node_(std::make_shared<ExprNode>(std::move(node))) {}

Condition simplified(const Condition& condition) {
  if (condition.kind < Condition::Kind::And) {
    const Truth known = prove(condition);
    if (known == Truth::Unknown) return condition;
    return known == Truth::Yes ? Condition() : !Condition();
  }
  const bool is_and = condition.kind == Condition::Kind::And;
  Condition rest{.kind = condition.kind};
  for (const Condition& given : condition.parts) {
    Condition part = simplified(given);
    if (is_and ? is_false(part) : is_true(part)) return part;
    if (!is_true(part) && !is_false(part)) rest.parts.push_back(std::move(part));
  }
  return rest.parts.size() == 1 ? rest.parts.front() : rest;
}

Expr make_expr(ExprNode node) {
  node.guard = simplified(node.guard);
  if (node.kind == Kind::Load && is_false(node.guard)) return constant(0, node.dtype);
  if (node.kind == Kind::Apply) {
    if (auto folded = fold_apply(node)) return *std::move(folded);
  }
  return Expr(std::move(node));
}

Expr constant(const Real& value, DType dtype) {
  if (!is_native(dtype)) fail<UnsupportedError>("kernels cannot compute with {}", dtype);
  const double number = value.example();
  if (value.is_constant() && dtype == DType::Bool) return truth(number != 0);
  if (value.is_constant() && is_integer(dtype) && std::abs(number) < 0x1p63) {
    return integer(static_cast<int64_t>(number), dtype);
  }
  const DType held = is_float(dtype) ? compute_dtype(dtype) : DType::F64;
  return cast(Expr({.kind = Kind::Real, .dtype = held, .real = value}), dtype);
}

Expr integer(const Sym& value, DType dtype) {
  if (value.is_constant() && !is_integer(dtype)) return constant(Real(value), dtype);
  const DType held = value.is_constant() ? dtype : DType::I64;
  return cast(Expr({.kind = Kind::Integer, .dtype = held, .index = value}), dtype);
}

Expr cast(const Expr& value, DType dtype) {
  if (value->dtype == dtype) return value;
  // Widening a half and narrowing it again changes nothing.
  if (value->kind == Kind::Cast && value->dtype == DType::F32 && is_narrow(dtype) &&
      value->operands[0]->dtype == dtype) {
    return value->operands[0];
  }
  return Expr({.kind = Kind::Cast, .dtype = dtype, .operands = {value}});
}

Expr apply(Primitive primitive, std::vector<Expr> operands) {
  DType dtype = operands.back()->dtype;
  if (primitive != Primitive::Select) {
    invariant(operands.front()->dtype == dtype && !is_narrow(dtype), "that operands share a dtype");
  }
  if (dtype == DType::Bool) {
    if (primitive == Primitive::Add || primitive == Primitive::Max) primitive = Primitive::Or;
    if (primitive == Primitive::Multiply || primitive == Primitive::Min) primitive = Primitive::And;
    if (primitive == Primitive::Abs) return operands[0];
    if (is_comparison(primitive)) {
      for (Expr& operand : operands) operand = cast(operand, DType::I32);
    }
  }
  if (is_comparison(primitive)) dtype = DType::Bool;
  return make_expr({.kind = Kind::Apply,
                    .dtype = dtype,
                    .operands = std::move(operands),
                    .primitive = primitive});
}

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  invariant(if_true->dtype == if_false->dtype, "that both choices have one dtype");
  return apply(Primitive::Select, {cast(condition, DType::Bool), if_true, if_false});
}

Expr draw(Primitive generator, const Expr& key, const Expr& position) {
  invariant(key->dtype == DType::I64 && is_index(position), "that a draw has a key and an index");
  std::vector<Expr> operands = {key};
  operands.insert(operands.end(), position->operands.begin(), position->operands.end());
  return Expr({.kind = Kind::Apply,
               .dtype = DType::F32,
               .operands = std::move(operands),
               .primitive = generator,
               .index = position->index});
}

Expr binary(Primitive primitive, const ExprOperand& a, const ExprOperand& b) {
  return apply(primitive, {a.like(b), b.like(a)});
}

Expr choose(const Expr& condition, const ExprOperand& if_true, const ExprOperand& if_false) {
  return select(condition, if_true.like(if_false), if_false.like(if_true));
}

void for_each_node(const Expr& root, const std::function<void(const ExprNode&)>& visitor) {
  if (root->operands.empty()) return visitor(*root.get());
  std::array<std::byte, 4096> room;  // Most expressions fit, and then allocate nothing.
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::unordered_set<const ExprNode*> seen(&memory);
  const auto visit = [&](const auto& self, const Expr& expr) -> void {
    if (!seen.insert(expr.get()).second) return;
    for (const Expr& operand : expr->operands) self(self, operand);
    visitor(*expr.get());
  };
  visit(visit, root);
}

void for_each_sym(const ExprNode& node, const std::function<void(const Sym&)>& visitor) {
  if (!node.index.is_constant()) visitor(node.index);
  const auto visit = [&](const auto& self, const Condition& condition) -> void {
    if (condition.kind < Condition::Kind::And) visitor(condition.lhs - condition.rhs);
    for (const Condition& part : condition.parts) self(self, part);
  };
  visit(visit, node.guard);
}

namespace {

Sym::Substitution replace_axes(const std::vector<Sym>& axes) {
  return [&axes](const Atom& atom) -> std::optional<Sym> {
    if (atom.kind != Atom::Kind::Variable || atom.id >= std::ssize(axes)) return std::nullopt;
    return axes[atom.id];
  };
}

}  // namespace

Sym substitute_axes(const Sym& value, const std::vector<Sym>& axes) {
  return value.substitute(replace_axes(axes));
}

Expr substitute_axes(const Expr& root, const std::vector<Sym>& axes) {
  const Sym::Substitution replacement = replace_axes(axes);
  return rewrite(root, [&](ExprNode& node) {
    node.index = node.index.substitute(replacement);
    node.guard = node.guard.substitute(replacement);
  });
}

Expr rewrite(const Expr& root, const std::function<void(ExprNode&)>& edit) {
  std::unordered_map<const ExprNode*, Expr> done;
  for_each_node(root, [&](const ExprNode& node) {
    ExprNode copy = node;
    for (Expr& operand : copy.operands) operand = done.at(operand.get());
    edit(copy);
    done.emplace(&node, make_expr(std::move(copy)));
  });
  return done.at(root.get());
}

bool has_variables(const Sym& value) {
  bool found = false;
  value.visit([&](const Atom& atom) { found = found || atom.kind == Atom::Kind::Variable; });
  return found;
}

}  // namespace graphopt
