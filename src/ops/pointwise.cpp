#include "ops/pointwise.h"

#include <algorithm>
#include <array>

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
  const DType dtype =
      result_dtype(std::span(operands).first(result == Result::First ? 1 : operands.size()));
  return result == Result::Float && !is_float(dtype) ? DType::F32 : dtype;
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

void lower_pointwise(Lowering& lowering, const Node& node, const Pointwise& definition) {
  const DType common = common_dtype(node.call(), definition.result);
  const DType wide = compute_dtype(common);
  lowering.define(node.result(), [&lowering, &node, &definition, common, wide](const Index& index) {
    const Call call = node.call();
    const TensorType& type = node.result()->type();
    Elements elements{lowering, call, {}};
    for (size_t i = 0; i < call.args().size(); ++i) {
      const Parameter& parameter = node.op().schema.parameters[i];
      const Arg& arg = call.args()[i];
      if (!is_operand(parameter)) continue;
      Expr& element = elements.values.emplace_back();
      if (arg.is_none()) continue;
      const bool is_scalar = !arg.is<Value*>() || arg.as<Value*>()->type().rank() == 0;
      const bool is_exact = is_scalar && (definition.exact_numbers || !promotes(parameter));
      const DType dtype = is_exact ? wide : common;
      if (is_condition(parameter)) {
        element = cast(lowering.read_broadcast(arg, type.sizes, index), DType::Bool);
      } else if (arg.is<Value*>()) {
        element = cast(cast(lowering.read_broadcast(arg, type.sizes, index), dtype), wide);
      } else {
        element = cast(
            arg.is<Sym>() ? integer(arg.as<Sym>(), dtype) : constant(arg.to_real(), dtype), wide);
      }
    }
    return cast(definition.formula(elements), type.dtype);
  });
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
