// A projection onto classes together with its cross entropy, so that the logits are never whole.
// The results after the first are its gradients by "input", "projection" and "bias". A graph that
// has the logits anyway passes them, which saves computing them again.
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
  if (input.dtype != DType::F32 && input.dtype != DType::F64 && input.dtype != DType::BF16)
    fail("{} is not f32, f64 or bf16", input);
  const DType wide = compute_dtype(input.dtype);
  if (call.type("target").dtype != DType::I64) fail("{} is not i64", call.type("target"));
  require_same_sizes(call, {input.sizes[1]}, {projection.sizes[0]});
  require_same_sizes(call, {input.sizes[0]}, call.type("target").sizes);
  for (const auto& [name, size] : {std::pair("bias", projection.sizes[1]),
                                   {"weight", projection.sizes[1]},
                                   {"row_weights", input.sizes[0]}}) {
    if (!call.has(name)) continue;
    const DType wanted = name == std::string_view("bias") ? input.dtype : wide;
    if (call.type(name).dtype != wanted) fail("{} is not {}", call.type(name), wanted);
    require_same_sizes(call, call.type(name).sizes, {size});
  }
  if (call.has("logits")) {
    require_same_dtype(input, call.type("logits"));
    require_same_sizes(call, call.type("logits").sizes, {input.sizes[0], projection.sizes[1]});
  }
  return {contiguous_type(wide, loss_sizes), contiguous_type(wide, input.sizes),
          dense_type(wide, projection.sizes, memory_order(projection.sizes, projection.strides)),
          contiguous_type(wide, {projection.sizes[1]})};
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
          : counts.to(compute_dtype(call.type("input").dtype));
  const Var divisor = reduction == kMean ? weights.sum({0}) : weights.scalar(1);
  std::vector<Value*> results =
      builder
          .add("graphopt.projected_row_losses",
               {call.arg("input"), call.arg("projection"), call.arg("bias"), classes,
                (weights / divisor).where(counts, 0), call.arg("logits")})
          ->results();
  results[0] =
      ((target.with(results[0]) * weights).where(counts, 0).sum({0}) / divisor).reshape({});
  return results;
}

void lower_row_losses(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const auto operand = [&](std::string_view name, Layout layout) {
    return call.has(name) ? std::optional(lowering.operand(call.value(name), layout))
                          : std::nullopt;
  };
  const auto gradient = [&](const Value* result) {
    return result->is_used() ? std::optional(lowering.allocate(result)) : std::nullopt;
  };
  const Routines::ProjectedLoss loss{
      .input = operand("input", Layout::Matrix),
      .projection = operand("projection", Layout::Matrix),
      .bias = operand("bias", Layout::Contiguous),
      .target = operand("target", Layout::Contiguous),
      .row_weights = operand("row_weights", Layout::Contiguous),
      .logits = lowering.is_for_gpu() ? std::nullopt : operand("logits", Layout::InnerUnit),
      .losses = lowering.allocate(node.results()[0]),
      .grad_input = gradient(node.results()[1]),
      .grad_projection = gradient(node.results()[2]),
      .grad_bias = gradient(node.results()[3])};
  const int products =
      (loss.logits ? 0 : 1) + (loss.grad_input ? 1 : 0) + (loss.grad_projection ? 1 : 0);
  lowering.call(
      {.description = loss,
       .flops = 2 * products * call.type("input").numel() * call.type("projection").sizes[1]});
}

}  // namespace

void define_projected_loss(OpTable& table) {
  const auto schema = [](std::string_view name, std::string_view rest) {
    return fmt::format(
        "graphopt::{}(Tensor input, Tensor projection, Tensor? bias, Tensor target, {}) -> "
        "(Tensor, Tensor, Tensor, Tensor)",
        name, rest);
  };
  define(table,
         {schema("projected_loss",
                 "Tensor? weight, int reduction, SymInt ignore_index, Tensor? logits=None")},
         {.infer = [](const Call& call) { return types_with(call, {}); },
          .decompose = decompose_loss});
  // A loss for each row, and the gradients of their weighted sum.
  define(table, {schema("projected_row_losses", "Tensor row_weights, Tensor? logits=None")},
         {.infer = [](const Call& call) { return types_with(call, call.type("target").sizes); },
          .lower = lower_row_losses});
}

}  // namespace graphopt::ops
