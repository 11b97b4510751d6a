// Sums, means and maxima of bags of embeddings, and their gradient.
#include "ops/formula.h"

namespace graphopt::ops {
namespace {

constexpr int64_t kSum = 0;
constexpr int64_t kMean = 1;
constexpr int64_t kMax = 2;

bool is_plain_sum(const Call& call) {
  return call.integer("mode") == kSum && call.integer("padding_idx") < 0;
}

// After the sums come each index's bag, which a plain sum does without, and two numbers for each
// bag.
Types infer_embedding_bag(const Call& call) {
  const TensorType& weight = call.type("weight");
  require_rank(weight, 2, 2);
  const Sym bags = call.type("offsets").numel() - (call.flag("include_last_offset") ? 1 : 0);
  const Shape sizes = {bags, weight.sizes[1]};
  const bool is_plain =
      is_plain_sum(call) && (weight.dtype == DType::F32 || weight.dtype == DType::F16);
  const DType index = call.type("indices").dtype;
  return {contiguous_type(weight.dtype, sizes),
          contiguous_type(index, {is_plain ? 0 : call.type("indices").numel()}),
          contiguous_type(index, {bags}),
          contiguous_type(index, call.integer("mode") == kMax ? sizes : Shape{bags})};
}

Types infer_without_gradient(const Call& call) {
  Types types = infer_embedding_bag(call);
  if (call.type("weight").device == "cpu")
    types[2] = contiguous_type(call.type("indices").dtype, {call.type("offsets").numel()});
  return types;
}

bool has_narrow_indices(const Call& call) {
  return call.type("indices").dtype == DType::I32 && call.type("offsets").dtype == DType::I32;
}

bool has_routine(const Call& call) {
  const auto is_vector = [&](const char* name, DType dtype) {
    return call.type(name).dtype == dtype && call.type(name).rank() == 1;
  };
  const int64_t mode = call.integer("mode");
  const DType index = has_narrow_indices(call) ? DType::I32 : DType::I64;
  return call.type("weight").dtype == DType::F32 && call.type("weight").device == "cpu" &&
         is_vector("indices", index) && is_vector("offsets", index) && mode >= kSum &&
         mode <= kMax &&
         (!call.has("per_sample_weights") ||
          (mode == kSum && is_vector("per_sample_weights", DType::F32) &&
           call.type("per_sample_weights").sizes == call.type("indices").sizes));
}

// Tracing expects each index's bag in bf16 too. A padding index that none equals brings them back.
bool needs_padding_index(const Call& call) {
  return is_plain_sum(call) && call.type("weight").dtype == DType::BF16;
}

std::vector<Value*> adapt_arguments(Builder& builder, const Call& call) {
  std::vector<Arg> args(call.args().begin(), call.args().end());
  if (needs_padding_index(call)) {
    args.back() = INT64_MAX;
    return builder.add(call.op(), std::move(args))->results();
  }
  if (!has_narrow_indices(call)) return {};
  args[1] = Var(builder, call.value("indices")).to(DType::I64);
  args[2] = Var(builder, call.value("offsets")).to(DType::I64);
  std::vector<Value*> results = builder.add(call.op(), std::move(args))->results();
  for (size_t i = 1; i < results.size(); ++i) results[i] = Var(builder, results[i]).to(DType::I32);
  return results;
}

void lower_embedding_bag(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const auto result = [&](size_t index) {
    const Value* value = node.results()[index];
    return lowering.allocate(value, row_major(value->type().rank()));
  };
  Routines::EmbeddingBag bag{.weight = lowering.operand(call.value("weight"), Layout::InnerUnit),
                             .indices = lowering.operand(call.value("indices"), Layout::Contiguous),
                             .offsets = lowering.operand(call.value("offsets"), Layout::Contiguous),
                             .out = result(0),
                             .bag_of_index = result(1),
                             .bag_sizes = result(2),
                             .largest = result(3),
                             .takes_mean = call.integer("mode") == kMean,
                             .takes_maximum = call.integer("mode") == kMax,
                             .padding_index = call.integer("padding_idx")};
  if (call.has("per_sample_weights"))
    bag.factors = lowering.operand(call.value("per_sample_weights"), Layout::Contiguous);
  lowering.call({.description = std::move(bag)});
}

Var weight_gradient(const Operands& x) {
  if (x.flag("sparse") || x.flag("scale_grad_by_freq") || is_half(x["grad"].dtype()))
    fail("this gradient is left to libtorch");
  const Var grad = x["grad"];
  const Var indices = x["indices"];
  const Var zeros = grad("aten.new_zeros", {Shape{x.sym("num_weights"), grad.sizes().at(1)}});
  const Var bag_sizes =
      x["bag_size"]("aten.slice.Tensor", {0, 0, grad.sizes()[0]})("aten.unsqueeze", {1});
  if (x.integer("mode") == kMax) {
    const Var largest = x["maximum_indices"].to(DType::I64);
    const Var is_filled = differs(bag_sizes, 0);
    return zeros("aten.scatter_add", {0, largest.where(is_filled, 0), grad.where(is_filled, 0)});
  }
  // An index's bag is the last that starts at or before it. Forward may not have kept that.
  const Sym count = indices.sizes().at(0);
  const Var offsets = x["offsets"];
  const Var starts = offsets("aten.new_zeros", {Shape{count + 1}})(
      "aten.index_add", {0, offsets, offsets("aten.ones_like")});
  const Var bags = starts("aten.cumsum", {0})("aten.slice.Tensor", {0, 0, count}) - Arg(1);
  const Var counts = differs(indices, x.arg("padding_idx"))(
      "aten.logical_and", {bags("aten.lt.Scalar", {grad.sizes()[0]})});
  const Var shares =
      x.integer("mode") == kMean ? grad / bag_sizes("aten.clamp_min", {1}).to(grad.dtype()) : grad;
  Var terms = shares("aten.index_select", {0, bags.where(counts, 0)});
  if (x.has("per_sample_weights")) terms = terms * x["per_sample_weights"]("aten.unsqueeze", {1});
  return zeros("aten.index_add", {0, indices, terms.where(counts("aten.unsqueeze", {1}), 0)});
}

}  // namespace

void define_embedding_bags(OpTable& table) {
  const std::string signature =
      "(Tensor weight, Tensor indices, Tensor offsets, bool scale_grad_by_freq=False, int mode=0, "
      "bool sparse=False, Tensor? per_sample_weights=None, bool include_last_offset=False, int "
      "padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)";
  for (const auto& [name, infer] :
       {std::pair("_embedding_bag", &infer_embedding_bag),
        std::pair("_embedding_bag_forward_only", &infer_without_gradient)}) {
    define(
        table, {name + signature},
        {.infer = infer,
         .covers = [](const Call& call) { return needs_padding_index(call) || has_routine(call); },
         .decompose = adapt_arguments,
         .lower = lower_embedding_bag});
  }
  define(
      table,
      {"_embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, Tensor offset2bag, "
       "Tensor bag_size, Tensor maximum_indices, SymInt num_weights, bool scale_grad_by_freq, int "
       "mode, bool sparse, Tensor? per_sample_weights, int padding_idx=-1)"},
      formula(weight_gradient));
}

}  // namespace graphopt::ops
