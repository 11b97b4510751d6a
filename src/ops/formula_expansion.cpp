#include "ops/formula_expansion.h"

#include <map>
#include <unordered_map>

#include "ops/var.h"
#include "support/format.h"

namespace graphopt::ops {
namespace {

using P = Primitive;

class FormulaBuilder {
 public:
  FormulaBuilder(Builder& builder, const std::vector<Value*>& operands)
      : builder_(builder), operands_(operands) {}

  Var tensor(const Expr& expr) {
    Value*& value = built_[expr.get()];
    if (value == nullptr) value = build(*expr.get());
    return {builder_, value};
  }

 private:
  static Arg number(const ExprNode& node) {
    if (node.kind == ExprNode::Kind::Holds) return is_true(node.guard);
    if (node.kind == ExprNode::Kind::Integer) return node.index;
    return node.kind == ExprNode::Kind::Real ? Arg(node.real) : Arg();
  }

  Value* build(const ExprNode& node) {
    if (const Arg constant = number(node); !constant.is_none())
      return builder_.call("aten.scalar_tensor", {constant}, {{"dtype", node.dtype}});
    if (node.kind == ExprNode::Kind::Load) return operands_.at(node.id);
    // With a number first, these take their operands the other way round.
    static const std::map<P, const char*> mirrored = {
        {P::Add, "add"}, {P::Multiply, "mul"}, {P::Less, "gt"}, {P::LessEqual, "ge"}};
    const Arg leading = number(*node.operands.at(0).get());
    if (node.kind == ExprNode::Kind::Apply && !leading.is_none() &&
        mirrored.contains(node.primitive))
      return tensor(node.operands[1])(fmt::format("aten.{}.Scalar", mirrored.at(node.primitive)),
                                      {leading});
    const Var first = tensor(node.operands.at(0));
    return node.kind == ExprNode::Kind::Cast ? first.to(node.dtype) : apply(node, first);
  }

  Var apply(const ExprNode& node, const Var& first) {
    static const std::map<P, const char*> with_number = {
        {P::Add, "add"},         {P::Subtract, "sub"},
        {P::Multiply, "mul"},    {P::Divide, "div"},
        {P::Equal, "eq"},        {P::NotEqual, "ne"},
        {P::Less, "lt"},         {P::LessEqual, "le"},
        {P::Fmod, "fmod"},       {P::Remainder, "remainder"},
        {P::And, "bitwise_and"}, {P::Or, "bitwise_or"},
        {P::Xor, "bitwise_xor"}};
    static const std::map<P, const char*> renamed = {
        {P::Negate, "neg"},  {P::Not, "bitwise_not"}, {P::Select, "where.self"},
        {P::Min, "minimum"}, {P::Max, "maximum"},     {P::Pow, "pow.Tensor_Tensor"}};
    const P primitive = node.primitive;
    if (with_number.contains(primitive)) {
      const Arg constant = number(*node.operands[1].get());
      return first(fmt::format("aten.{}.{}", with_number.at(primitive),
                               constant.is_none() ? "Tensor" : "Scalar"),
                   {constant.is_none() ? Arg(tensor(node.operands[1])) : constant});
    }
    std::vector<Arg> rest;
    for (const Expr& operand : std::span(node.operands).subspan(1))
      rest.emplace_back(tensor(operand));
    if (primitive == P::TruncDivide || primitive == P::FloorDivide) {
      return first("aten.div.Tensor_mode", rest,
                   {{"rounding_mode", primitive == P::TruncDivide ? "trunc" : "floor"}});
    }
    if (primitive == P::Erfc) return -first("aten.erf") + 1.0;
    return first(fmt::format("aten.{}", renamed.contains(primitive) ? renamed.at(primitive)
                                                                    : info(primitive).name),
                 rest);
  }

  Builder& builder_;
  const std::vector<Value*>& operands_;
  std::unordered_map<const ExprNode*, Value*> built_;
};

}  // namespace

Value* build_formula(Builder& builder, const Expr& formula, const std::vector<Value*>& operands) {
  bool has_ops = true;
  for_each_node(formula, [&](const ExprNode& node) {
    const P primitive = node.primitive;
    if (primitive == P::Copysign || primitive == P::ShiftLeft || primitive == P::ShiftRight)
      has_ops = false;
    if (node.kind == ExprNode::Kind::Holds && !is_true(node.guard) && !is_false(node.guard))
      has_ops = false;
  });
  return has_ops ? static_cast<Value*>(FormulaBuilder(builder, operands).tensor(formula)) : nullptr;
}

}  // namespace graphopt::ops
