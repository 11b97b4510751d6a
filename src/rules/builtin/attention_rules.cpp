#include "rules/builtin/attention_rules.h"

#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr std::string_view kAttention = R"(
{also}rule attention(
        q: [{batch}, l, d], kt: [{batch}, d, s], v: [{batch}, s, e], q_scale: Scalar?, k_scale: Scalar?,
        factor: Scalar?, divisor: Scalar?, {more_parameters}):
    product = {product}
    scores = either(product / divisor, product * factor)
    weights = {softmax}
    match   y = {dropped} @ v
    where   y.shape == [{batch}, l, e] and q.is_floating_point() and v.dtype == y.dtype
    where   (q.dtype == v.dtype or q.dtype == float32) and (kt.dtype == v.dtype or kt.dtype == float32)
    where   {mask_condition}
    where   {dropout_condition}
    where   {scale_condition}
    q4, k4, v4 = [q.to(v.dtype){widen}, kt.mT.to(v.dtype){widen}, v{widen}]
    bias = {bias}
    seed = {seed}
    scale = 1.0 * q_scale * k_scale * factor / (1.0 * divisor)
    out, logsumexp = graphopt::attention(q4, k4, v4, bias, seed, scale, {p}, {flags})
    replace out{narrow}.contiguous()
    backward dy
    dq, dk, dv{ds} = graphopt::{biased}attention_backward(
        dy{widen}, q4, k4, v4, out, logsumexp, bias, seed, scale, {p}, {flags})
    gradient q, kt, v{and_mask} = [dq{narrow}.to(q.dtype), dk{narrow}.mT.to(kt.dtype), dv{narrow}{dmask}]
)";

struct AttentionForm {
  bool has_heads;
  bool is_safe;
  bool fills;
  bool drops;
  bool trains_bias;
};

// `half` is the type of the graph's half-precision batched products, if it has any. Autocast or the
// model may then scale the factors and compute the softmax in f32, and round its result before or
// after the dropout.
std::string attention_rule(AttentionForm form, std::string_view half, bool is_first) {
  const auto maybe_cast = [&](const std::string& value, std::string_view dtype) {
    return half.empty() ? value : fmt::format("either(({0}).to({1}), {0})", value, dtype);
  };
  const std::string masked =
      maybe_cast(form.fills ? "masked_fill(scores, mask, fill)" : "scores + mask", "float32");
  const std::string weights = maybe_cast("weights", half);
  const auto spelled = [](bool flag) { return flag ? "True" : "False"; };
  return fmt::format(
      kAttention, fmt::arg("also", is_first ? "" : "also "),
      fmt::arg("product", fmt::format("({}) @ ({})", maybe_cast("q * q_scale", half),
                                      maybe_cast("kt * k_scale", half))),
      fmt::arg("batch", form.has_heads ? "b, h" : "b"),
      fmt::arg("softmax", form.is_safe ? fmt::format("_safe_softmax({}, -1)", masked)
                                       : fmt::format("_softmax({}, -1, _)", masked)),
      fmt::arg("dropped",
               form.drops ? maybe_cast(fmt::format("native_dropout({}, p, True)[0]", weights), half)
                          : weights),
      fmt::arg("mask_condition",
               form.fills
                   ? "fill <= -1"
                   : "mask == None or mask.dtype == v.dtype or (mask.is_floating_point() and "
                     "promote_types(promote_types(mask.dtype, v.dtype), float32) == float32)"),
      fmt::arg("bias", form.fills
                           ? "masked_fill(zeros_like(mask, dtype=v.dtype), mask, fill)"
                           : "mask if mask == None or mask.dtype == v.dtype else mask.to(float32)"),
      fmt::arg("more_parameters",
               fmt::format("{}{}",
                           form.fills ? "mask, fill: Scalar"
                                      : (form.trains_bias ? "mask" : "mask: Tensor?"),
                           form.drops ? ", p: Scalar" : "")),
      fmt::arg("scale_condition",
               form.trains_bias ? "not 1.0 * q_scale * k_scale * factor == 0" : "True"),
      fmt::arg("biased", form.trains_bias ? "biased_" : ""),
      fmt::arg("ds", form.trains_bias ? ", ds" : ""),
      fmt::arg("and_mask", form.trains_bias ? ", mask" : ""),
      fmt::arg("dmask", form.trains_bias
                            ? ", (graphopt::sum_to(ds, mask.shape) / scale).to(mask.dtype)"
                            : ""),
      fmt::arg("dropout_condition", form.drops ? "p > 0 and p < 1" : "True"),
      fmt::arg("p", form.drops ? "p" : "0.0"),
      fmt::arg("seed", form.drops ? "graphopt::random_key()" : "None"),
      fmt::arg("widen", form.has_heads ? "" : ".unsqueeze(0)"),
      fmt::arg("narrow", form.has_heads ? "" : ".squeeze(0)"),
      fmt::arg("flags", fmt::format("{}, {}", spelled(form.is_safe), spelled(form.fills))));
}

}  // namespace

std::string attention_rules(const Graph& graph, const std::set<std::string_view>& present,
                            bool is_for_gpu) {
  std::string_view half;
  for (const Node* node : graph.nodes()) {
    if (node->op().family() == "aten.bmm" && is_half(node->result()->type().dtype))
      half = node->result()->type().dtype == DType::BF16 ? "bfloat16" : "float16";
  }
  std::string text;
  for (int number = 0;
       number < (graph.has_backward && !is_for_gpu ? 32 : 16) && present.contains("aten.bmm");
       ++number) {
    const auto bit = [&](int position) { return ((number >> position) & 1) != 0; };
    const AttentionForm form{bit(0), bit(1), bit(2), bit(3), bit(4)};
    if (present.contains(form.is_safe ? "aten._safe_softmax" : "aten._softmax") &&
        (!form.fills || (present.contains("aten.masked_fill") && !form.trains_bias)) &&
        (!form.drops || present.contains("aten.native_dropout"))) {
      text += attention_rule(form, half, text.empty());
    }
  }
  return text;
}

}  // namespace graphopt::rules
