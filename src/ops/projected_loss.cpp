// A projection onto classes together with its cross entropy, so that the logits are never whole.
// The results after the first are its gradients by "input", "projection" and "bias".
#include "ops/registry.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

constexpr int64_t kMean = 1;
constexpr int64_t kSum = 2;

Types types_with(const Call& call, const Shape& loss_sizes) {
  const TensorType& input = call.type("input");
  const TensorType& projection = call.type("projection");
  require_rank(input, 2, 2);
  require_rank(projection, 2, 2);
  require_same_dtype(input, projection);
  if (input.dtype != DType::F32 && input.dtype != DType::F64) fail("{} is not f32 or f64", input);
  if (call.type("target").dtype != DType::I64) fail("{} is not i64", call.type("target"));
  require_same_sizes(call, {input.sizes[1]}, {projection.sizes[0]});
  require_same_sizes(call, {input.sizes[0]}, call.type("target").sizes);
  for (const auto& [name, size] : {std::pair("bias", projection.sizes[1]),
                                   {"weight", projection.sizes[1]},
                                   {"row_weights", input.sizes[0]}}) {
    if (!call.has(name)) continue;
    require_same_dtype(input, call.type(name));
    require_same_sizes(call, call.type(name).sizes, {size});
  }
  return {
      contiguous_type(input.dtype, loss_sizes), contiguous_type(input.dtype, input.sizes),
      dense_type(input.dtype, projection.sizes, memory_order(projection.sizes, projection.strides)),
      contiguous_type(input.dtype, {projection.sizes[1]})};
}

std::vector<Value*> decompose_loss(Builder& builder, const Call& call) {
  const int64_t reduction = call.integer("reduction");
  if (reduction != kMean && reduction != kSum) fail("the reduction must be a mean or a sum");
  const Var target(builder, call.value("target"));
  const Var counts = differs(target, call.arg("ignore_index"));
  const Var classes = target.where(counts, 0);
  const Var weights =
      call.has("weight")
          ? target.with(call.value("weight"))("aten.index_select", {0, classes}).where(counts, 0)
          : counts.to(call.type("input").dtype);
  const Var divisor = reduction == kMean ? weights.sum({0}) : weights.scalar(1);
  std::vector<Value*> results =
      builder
          .add("graphopt.projected_row_losses",
               {call.arg("input"), call.arg("projection"), call.arg("bias"), classes,
                (weights / divisor).where(counts, 0)})
          ->results();
  results[0] =
      ((target.with(results[0]) * weights).where(counts, 0).sum({0}) / divisor).reshape({});
  return results;
}

void lower_row_losses(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  RoutineCall routine{.routine = "projected_loss"};
  for (const Parameter& parameter : node.op().schema.parameters) {
    std::optional<Strided>& operand = routine.reads.emplace_back();
    if (!call.has(parameter.name)) continue;
    Value* value = call.value(parameter.name);
    operand =
        lowering.operand(value, value->type().rank() == 2 ? Layout::Matrix : Layout::Contiguous);
  }
  for (const Value* result : node.results()) {
    std::optional<Strided>& memory = routine.writes.emplace_back();
    if (result->index() > 0 && !result->is_used()) continue;
    memory = lowering.allocate(result);
    if (result->index() < 3)
      routine.flops =
          routine.flops + 2 * call.type("input").numel() * call.type("projection").sizes[1];
  }
  lowering.call(std::move(routine));
}

}  // namespace

void define_projected_loss(OpTable& table) {
  const auto schema = [](std::string_view name, std::string_view rest) {
    return fmt::format(
        "graphopt::{}(Tensor input, Tensor projection, Tensor? bias, Tensor target, {}) -> "
        "(Tensor, Tensor, Tensor, Tensor)",
        name, rest);
  };
  define(table, {schema("projected_loss", "Tensor? weight, int reduction, SymInt ignore_index")},
         {.infer = [](const Call& call) { return types_with(call, {}); },
          .decompose = decompose_loss});
  // A loss for each row, and the gradients of their weighted sum.
  define(table, {schema("projected_row_losses", "Tensor row_weights")},
         {.infer = [](const Call& call) { return types_with(call, call.type("target").sizes); },
          .lower = lower_row_losses});
}

}  // namespace graphopt::ops
