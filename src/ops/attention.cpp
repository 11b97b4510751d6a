#include "ops/attention_formula.h"
#include "ops/expansion.h"
#include "ops/formula.h"

namespace graphopt::ops {
namespace {

// The memory order [batch, position, head, depth], in which a projection leaves its result.
const DimOrder& by_position() {
  static const DimOrder order = {0, 2, 1, 3};
  return order;
}

void check_operands(const Call& call) {
  const TensorType& query = call.type("query");
  const TensorType& key = call.type("key");
  for (const char* name : {"query", "key", "value"}) {
    require_rank(call.type(name), 4, 4);
    require_same_dtype(query, call.type(name));
  }
  if (key.sizes[0].example() != query.sizes[0].example())
    fail<UnsupportedError>("attention with a broadcast batch");
  // Only our own ops let the values have a depth of their own.
  const size_t shared_dims = call.op().is_internal() ? 3 : 4;
  require_same_sizes(call, part(key.sizes, 0, shared_dims),
                     part(call.type("value").sizes, 0, shared_dims));
  if (call.op().is_internal() && !call.arg("dropout_p").is_number(0)) {
    const double dropped = call.real("dropout_p").example();
    // The routines take the seed's first 8 bytes as the key, whatever its type.
    const bool has_key =
        call.has("seed") &&
        always(less_equal(8, call.type("seed").numel() * byte_size(call.type("seed").dtype)));
    if (!has_key || !(dropped > 0 && dropped < 1))
      fail("dropout needs a seed of 8 bytes or more, and a probability below 1");
  }
  require_same_sizes(call, {query.sizes[0], query.sizes[3]}, {key.sizes[0], key.sizes[3]});
  call.require(less(0, key.sizes[1]), "a head");
  call.require(equal(mod(query.sizes[1], key.sizes[1]), 0),
               "the key's heads to divide the query's");
  if (!call.has("attn_mask")) return;
  const Shape scores = replaced(query.sizes, 3, key.sizes[2]);
  require_same_sizes(call, scores, broadcast_sizes(call, scores, call.type("attn_mask").sizes));
}

bool is_plain(const Call& call) {
  return is_float(call.type("query").dtype) &&
         (call.has("seed") || call.arg("dropout_p").is_number(0)) &&
         (!call.has("attn_mask") || is_float(call.type("attn_mask").dtype));
}

Shape output_sizes(const Call& call) {
  return replaced(call.type("query").sizes, 3, call.type("value").sizes[3]);
}

Shape logsumexp_sizes(const Call& call) {
  const Shape queries = part(call.type("query").sizes, 0, 3);
  return call.has("is_safe") ? joined(queries, {2}) : queries;
}

Types infer_attention(const Call& call) {
  check_operands(call);
  const TensorType& query = call.type("query");
  if (call.op().is_internal()) {
    return {dense_type(query.dtype, output_sizes(call), by_position()),
            contiguous_type(compute_dtype(query.dtype), logsumexp_sizes(call))};
  }
  return {type_like(query, query.dtype, {}),
          dense_type(compute_dtype(query.dtype), part(query.sizes, 0, 3), {0, 2, 1})};
}

Types infer_attention_backward(const Call& call) {
  check_operands(call);
  const Shape sizes = output_sizes(call);
  require_same_sizes(call, call.type("grad_out").sizes, sizes);
  require_same_sizes(call, call.type("out").sizes, sizes);
  require_same_sizes(call, call.type("logsumexp").sizes, logsumexp_sizes(call));
  Types types;
  for (const char* name : {"query", "key", "value"}) {
    types.emplace_back(dense_type(call.type(name).dtype, call.type(name).sizes, by_position()));
  }
  return types;
}

Types infer_biased_attention_backward(const Call& call) {
  Types types = infer_attention_backward(call);
  const TensorType& query = call.type("query");
  types.emplace_back(
      contiguous_type(query.dtype, replaced(query.sizes, 3, call.type("key").sizes[2])));
  return types;
}

// The gradient of a tensor that was broadcast to `self`.
Var sum_to(const Operands& x) {
  const Shape sizes = x.syms("size");
  const int rank = x["self"].type().rank();
  const int added = rank - static_cast<int>(sizes.size());
  std::vector<int> dims;
  for (int dim = 0; dim < rank; ++dim) {
    if (dim < added || sizes[dim - added] == 1) dims.push_back(dim);
  }
  return x.wide("self").sum(dims).reshape(sizes).to(x["self"].dtype());
}

std::optional<Strided> broadcast_mask(Lowering& lowering, const Call& call) {
  if (!call.has("attn_mask")) return std::nullopt;
  Strided mask = lowering.operand(call.value("attn_mask"), Layout::Any);
  const Shape scores = replaced(call.type("query").sizes, 3, call.type("key").sizes[2]);
  Shape strides(scores.size());
  for (int i = 0; i < mask.type.rank(); ++i) {
    if (mask.type.sizes.rbegin()[i].example() == scores.rbegin()[i].example())
      strides.rbegin()[i] = mask.type.strides.rbegin()[i];
  }
  mask.type.sizes = scores;
  mask.type.strides = std::move(strides);
  return mask;
}

// `Routine` is Routines::Attention or Routines::AttentionGradient.
template <class Routine>
void describe_scores(Routine& routine, Lowering& lowering, const Call& call) {
  routine.query = lowering.operand(call.value("query"), Layout::InnerUnit);
  routine.key = lowering.operand(call.value("key"), Layout::InnerUnit);
  routine.value = lowering.operand(call.value("value"), Layout::InnerUnit);
  routine.mask = broadcast_mask(lowering, call);
  if (call.has("seed")) routine.seed = lowering.operand(call.value("seed"), Layout::Contiguous);
  const Real depth(call.type("query").sizes[3]);
  routine.scoring = {
      .scale = call.has("scale") ? call.real("scale") : 1.0 / Real(Real::Kind::Sqrt, {depth}),
      .dropout_probability = call.real("dropout_p"),
      .is_causal = call.flag("is_causal"),
      .mask_fills = call.flag("mask_fills"),
      .hidden_rows_are_nan = call.has("is_safe") && !call.flag("is_safe")};
}

// Of one product such as that of the queries and the keys.
Sym product_flops(const Call& call) {
  return 2 * call.type("query").numel() * call.type("key").sizes[2];
}

void lower_attention(Lowering& lowering, const Node& node) {
  Routines::Attention attention;
  describe_scores(attention, lowering, node.call());
  const Value* logsumexp = node.results()[1];
  attention.scoring.has_gradient = logsumexp->is_used();
  attention.out = lowering.allocate(node.results()[0], by_position());
  attention.logsumexp = lowering.allocate(logsumexp, row_major(logsumexp->type().rank()));
  lowering.call({.description = std::move(attention), .flops = 2 * product_flops(node.call())});
}

void lower_attention_backward(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  Routines::AttentionGradient gradient;
  gradient.grad_out = lowering.operand(call.value("grad_out"), Layout::InnerUnit);
  describe_scores(gradient, lowering, call);
  gradient.scoring.has_gradient = true;
  gradient.out = lowering.operand(call.value("out"), Layout::InnerUnit);
  gradient.logsumexp = lowering.operand(call.value("logsumexp"), Layout::Any);
  gradient.grad_query = lowering.allocate(node.results()[0], by_position());
  gradient.grad_key = lowering.allocate(node.results()[1], by_position());
  gradient.grad_value = lowering.allocate(node.results()[2], by_position());
  if (node.results().size() > 3) {
    if (lowering.is_for_gpu())
      fail<UnsupportedError>(
          "it was lowered for the CPU\n  help: compile the graph as it was captured");
    gradient.grad_products = lowering.allocate(node.results()[3], row_major(4));
  }
  lowering.call({.description = std::move(gradient), .flops = 5 * product_flops(call)});
}

}  // namespace

void define_attention(OpTable& table) {
  define(table,
         {"_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, "
          "float dropout_p=0., "
          "bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, "
          "Tensor logsumexp)"},
         expanding({.infer = infer_attention, .covers = is_plain, .lower = lower_attention},
                   [](const Operands& x) { return attention_by_formula(x); }));
  define(table,
         {"_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, "
          "Tensor key, Tensor value, "
          "Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, Tensor? "
          "attn_mask=None, float? scale=None) -> "
          "(Tensor grad_query, Tensor grad_key, Tensor grad_value)"},
         expanding({.infer = infer_attention_backward,
                    .covers = is_plain,
                    .lower = lower_attention_backward},
                   [](const Operands& x) { return attention_gradients_by_formula(x); }));

  // What a written-out attention becomes. `is_safe` is as in _safe_softmax. With `mask_fills`, the
  // mask's nonzero entries replace the logits.
  constexpr std::string_view kSettings =
      "Tensor? attn_mask, Tensor? seed, float scale, float dropout_p, bool is_safe, bool "
      "mask_fills";
  define(table,
         {fmt::format(
             "graphopt::attention(Tensor query, Tensor key, Tensor value, {}) -> (Tensor, Tensor)",
             kSettings)},
         {.infer = infer_attention, .covers = is_plain, .lower = lower_attention});
  define(
      table,
      {fmt::format("graphopt::attention_backward(Tensor grad_out, Tensor query, Tensor key, "
                   "Tensor value, Tensor out, Tensor logsumexp, {}) -> (Tensor, Tensor, Tensor)",
                   kSettings)},
      {.infer = infer_attention_backward, .covers = is_plain, .lower = lower_attention_backward});
  // For a bias that is trained. The last result is the gradient by the unscaled scores.
  define(table,
         {fmt::format(
             "graphopt::biased_attention_backward(Tensor grad_out, Tensor query, Tensor key, "
             "Tensor value, Tensor out, Tensor logsumexp, {}) -> (Tensor, Tensor, Tensor, Tensor)",
             kSettings)},
         {.infer = infer_biased_attention_backward,
          .covers = is_plain,
          .lower = lower_attention_backward});
  define(table, {"graphopt::sum_to(Tensor self, SymInt[] size)"}, formula(sum_to));

  // What PyTorch's attention for GPUs becomes in a library without libtorch.
  constexpr std::string_view kFlashSettings =
      "Tensor? attn_mask, Tensor? seed, float? scale, float dropout_p, bool is_causal";
  define(table,
         {fmt::format("graphopt::flash_attention(Tensor query, Tensor key, Tensor value, {}) -> "
                      "(Tensor, Tensor)",
                      kFlashSettings)},
         {.infer = infer_attention, .covers = is_plain, .lower = lower_attention});
  define(
      table,
      {fmt::format("graphopt::flash_attention_backward(Tensor grad_out, Tensor query, Tensor key, "
                   "Tensor value, Tensor out, Tensor logsumexp, {}) -> (Tensor, Tensor, Tensor)",
                   kFlashSettings)},
      {.infer = infer_attention_backward, .covers = is_plain, .lower = lower_attention_backward});
}

}  // namespace graphopt::ops
