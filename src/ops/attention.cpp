#include <limits>

#include "ops/expansion.h"
#include "ops/registry.h"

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
  // Only our own op lets the values have a depth of their own.
  const size_t shared_dims = call.has("is_safe") ? 3 : 4;
  require_same_sizes(call, part(key.sizes, 0, shared_dims),
                     part(call.type("value").sizes, 0, shared_dims));
  if (call.has("is_safe") && !call.arg("dropout_p").is_number(0)) {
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
  if (call.has("is_safe")) {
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
  attention.out = lowering.allocate(node.results()[0], by_position());
  attention.logsumexp = lowering.allocate(logsumexp, row_major(logsumexp->type().rank()));
  lowering.call({.description = std::move(attention), .flops = 2 * product_flops(node.call())});
}

void lower_attention_backward(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  Routines::AttentionGradient gradient;
  gradient.grad_out = lowering.operand(call.value("grad_out"), Layout::InnerUnit);
  describe_scores(gradient, lowering, call);
  gradient.out = lowering.operand(call.value("out"), Layout::InnerUnit);
  gradient.logsumexp = lowering.operand(call.value("logsumexp"), Layout::Any);
  gradient.grad_query = lowering.allocate(node.results()[0], by_position());
  gradient.grad_key = lowering.allocate(node.results()[1], by_position());
  gradient.grad_value = lowering.allocate(node.results()[2], by_position());
  lowering.call({.description = std::move(gradient), .flops = 5 * product_flops(call)});
}

// The operands and steps that the expansions of ATen's fused attention and of its gradient share.
struct AttentionFormula {
  Var query, key, value;
  Real scale;

  explicit AttentionFormula(const Operands& x)
      : query(x.wide("query")),
        key(ungrouped(x, "key")),
        value(ungrouped(x, "value")),
        scale(x.has("scale") ? x.real("scale")
                             : 1.0 / Real(Real::Kind::Sqrt, {Real(query.sizes()[3])})) {}

  static Shape grouped_sizes(const Operands& x, const char* name) {
    const Shape& sizes = x.type(name).sizes;
    return {sizes[0], sizes[1], floordiv(x.type("query").sizes[1], sizes[1]), sizes[2], sizes[3]};
  }
  static Var ungrouped(const Operands& x, const char* name) {
    const Sym& heads = x.type("query").sizes[1];
    if (x.type(name).sizes[1] == heads) return x.wide(name);
    return x.wide(name)("aten.unsqueeze", {2})("aten.expand", {grouped_sizes(x, name)})
        .reshape(replaced(x.type(name).sizes, 1, heads));
  }
  static Var regrouped(const Operands& x, const Var& gradient, const char* name) {
    if (gradient.sizes() == x.type(name).sizes) return gradient;
    return gradient.reshape(grouped_sizes(x, name))("aten.sum.dim_IntList", {2});
  }
  static Var times(const Var& a, const Var& b) { return a("aten.matmul", {b}); }
  static Var flipped(const Var& a) { return a("aten.transpose.int", {2, 3}); }

  static constexpr double kHidden = -std::numeric_limits<double>::infinity();

  [[nodiscard]] Var scores(const Operands& x) const {
    const Var all = (times(query, flipped(key)) * scale).plus_optional(x.wide("attn_mask"));
    if (!x.flag("is_causal")) return all;
    return all.where(all.positions(3)("aten.le.Tensor", {all.positions(2)}), kHidden);
  }
};

// A row that is wholly hidden has no weights, and a logsumexp of 0.
std::vector<Value*> expand_attention(const Operands& x) {
  const AttentionFormula a(x);
  const Var scores = a.scores(x);
  const Var peak = scores.amax({3});
  const Var is_seen = differs(peak, AttentionFormula::kHidden);
  const Var shift = peak.where(is_seen, 0);
  const Var weights = (scores - shift)("aten.exp");
  const Var total = weights.sum({3}).where(is_seen, 1);
  return {AttentionFormula::times(weights / total, a.value),
          (total("aten.log") + shift)("aten.squeeze.dim", {3})};
}

std::vector<Value*> expand_attention_backward(const Operands& x) {
  const AttentionFormula a(x);
  const Var gradient = x.wide("grad_out");
  const Var weights = (a.scores(x) - x["logsumexp"]("aten.unsqueeze", {3}))("aten.exp");
  const Var of_weights = AttentionFormula::times(gradient, AttentionFormula::flipped(a.value));
  const Var of_scores = weights * (of_weights - (gradient * x.wide("out")).sum({3})) * a.scale;
  return {AttentionFormula::times(of_scores, a.key),
          AttentionFormula::regrouped(
              x, AttentionFormula::times(AttentionFormula::flipped(of_scores), a.query), "key"),
          AttentionFormula::regrouped(
              x, AttentionFormula::times(AttentionFormula::flipped(weights), gradient), "value")};
}

}  // namespace

void define_attention(OpTable& table) {
  define(table,
         {"_scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, Tensor value, "
          "float dropout_p=0., "
          "bool is_causal=False, *, Tensor? attn_mask=None, float? scale=None) -> (Tensor output, "
          "Tensor logsumexp)"},
         expanding({.infer = infer_attention, .covers = is_plain, .lower = lower_attention},
                   expand_attention));
  define(table,
         {"_scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, Tensor query, "
          "Tensor key, Tensor value, "
          "Tensor out, Tensor logsumexp, float dropout_p, bool is_causal, *, Tensor? "
          "attn_mask=None, float? scale=None) -> "
          "(Tensor grad_query, Tensor grad_key, Tensor grad_value)"},
         expanding({.infer = infer_attention_backward,
                    .covers = is_plain,
                    .lower = lower_attention_backward},
                   expand_attention_backward));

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
}

}  // namespace graphopt::ops
