#include "ops/pointwise.h"

#include <algorithm>
#include <array>

#include "ops/formula_expansion.h"

namespace graphopt::ops {
namespace {

bool is_operand(const Parameter& parameter) {
  return parameter.type == "Tensor" || parameter.type == "Scalar";
}
bool is_condition(const Parameter& parameter) {
  return parameter.name == "condition" || parameter.name == "mask";
}

// Settings such as `alpha` and `threshold` have no say in the dtype.
bool promotes(const Parameter& parameter) {
  constexpr std::array kScalarOperands = {"self", "other", "exponent", "min", "max"};
  return parameter.type == "Tensor" ? !is_condition(parameter)
                                    : std::ranges::count(kScalarOperands, parameter.name) > 0;
}

DType common_dtype(const Call& call, Result result) {
  std::vector<Arg> operands;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = call.op().schema.parameters[i];
    if (is_operand(parameter) && promotes(parameter) && !call.args()[i].is_none()) {
      operands.push_back(call.args()[i]);
    }
  }
  const DType of_reals = call.graph().default_dtype;
  const DType dtype = result_dtype(
      std::span(operands).first(result == Result::First ? 1 : operands.size()), of_reals);
  return result == Result::Float && !is_float(dtype) ? of_reals : dtype;
}

Types infer_pointwise(const Call& call, Result result) {
  std::vector<TensorType> operands;
  Shape sizes;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Arg& arg = call.args()[i];
    const Parameter& parameter = call.op().schema.parameters[i];
    if (arg.is<Value*>()) {
      operands.push_back(arg.as<Value*>()->type());
      sizes = broadcast_sizes(call, sizes, operands.back().sizes);
    } else if (arg.is_number() && (parameter.type == "Tensor" || parameter.name == "other")) {
      operands.emplace_back();
    } else if (arg.is<std::complex<double>>()) {
      require_native(DType::C64);
    }
  }
  const DType dtype = common_dtype(call, result);
  return {elementwise_type(result == Result::Bool ? DType::Bool : dtype, sizes, operands)};
}

// `read` gives an element of a tensor argument.
Expr element_of_result(const Call& call, const Pointwise& definition, Lowering* lowering,
                       const std::function<Expr(const Arg&)>& read) {
  const DType common = common_dtype(call, definition.result);
  const DType wide = compute_dtype(common);
  Elements elements{lowering, call, common, {}};
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = call.op().schema.parameters[i];
    const Arg& arg = call.args()[i];
    if (!is_operand(parameter)) continue;
    Expr& element = elements.values.emplace_back();
    if (arg.is_none()) continue;
    const bool is_scalar = !arg.is<Value*>() || arg.as<Value*>()->type().rank() == 0;
    const bool is_exact =
        is_scalar && ((definition.exact_numbers && i > 0) || !promotes(parameter));
    const DType dtype = is_exact ? wide : common;
    if (is_condition(parameter)) {
      element = cast(read(arg), DType::Bool);
    } else if (arg.is<Value*>()) {
      element = cast(cast(read(arg), dtype), wide);
    } else {
      element = cast(arg.is<Sym>() ? integer(arg.as<Sym>(), dtype) : constant(arg.to_real(), dtype),
                     wide);
    }
  }
  return definition.formula(elements);
}

void lower_pointwise(Lowering& lowering, const Node& node, const Pointwise& definition) {
  lowering.define(node.result(), [&lowering, &node, &definition](const Index& index) {
    const TensorType& type = node.result()->type();
    const auto read = [&](const Arg& arg) {
      return lowering.read_broadcast(arg, type.sizes, index);
    };
    return cast(element_of_result(node.call(), definition, &lowering, read), type.dtype);
  });
}

Value* expand_pointwise(Builder& builder, const Call& call, const Pointwise& definition) {
  std::vector<Value*> operands;
  const Expr formula = element_of_result(call, definition, nullptr, [&](const Arg& arg) {
    operands.push_back(arg.as<Value*>());
    return Expr({.kind = ExprNode::Kind::Load,
                 .dtype = operands.back()->type().dtype,
                 .id = static_cast<int>(operands.size()) - 1});
  });
  Value* result = build_formula(builder, formula, operands);
  const auto is_itself = [&](const Node* node) { return &node->op() == &call.op(); };
  if (result == nullptr || std::ranges::any_of(builder.added(), is_itself)) return nullptr;
  const Shape sizes = infer(call).at(0).value().sizes;
  return result->type().sizes == sizes ? result : builder.call("aten.expand", {result, sizes});
}

}  // namespace

Op pointwise(Pointwise definition) {
  const Result result = definition.result;
  Op op{.traits = {.pointwise = true, .commutative = definition.commutative},
        .infer = [result](const Call& call) { return infer_pointwise(call, result); },
        .simplify = definition.simplify};
  if (const auto accepts = definition.accepts) {
    op.covers = [=](const Call& call) { return accepts(common_dtype(call, result)); };
  }
  op.expand = [definition](Builder& builder, const Call& call) {
    return expand_pointwise(builder, call, definition);
  };
  op.lower = [definition = std::move(definition)](Lowering& lowering, const Node& node) {
    lower_pointwise(lowering, node, definition);
  };
  return op;
}

Value* if_same_type(const Node& node, std::string_view name) {
  const Arg& operand = node.call().arg(name);
  if (!operand.is<Value*>()) return nullptr;
  const TensorType& from = operand.as<Value*>()->type();
  return from == node.result()->type() ? operand.as<Value*>() : nullptr;
}

}  // namespace graphopt::ops
