#include "rules/builtin/fusions.h"

#include <algorithm>
#include <map>
#include <set>

#include "rules/rewrite/backward_half.h"
#include "rules/rewrite/site_gradients.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt::rules {
namespace {

using Families = std::set<std::string_view>;

constexpr std::string_view kAttention = R"(
{also}rule attention(
        q: [{batch}, l, d], kt: [{batch}, d, s], v: [{batch}, s, e], q_scale: Scalar?, k_scale: Scalar?,
        factor: Scalar?, divisor: Scalar?, {more_parameters}):
    product = (q * q_scale) @ (kt * k_scale)
    scores = either(product / divisor, product * factor)
    weights = {softmax}
    match   y = {dropped} @ v
    where   y.shape == [{batch}, l, e] and q.is_floating_point() and v.dtype == q.dtype
    where   {mask_condition}
    where   {dropout_condition}
    where   {scale_condition}
    q4, k4, v4 = [q{widen}, kt.mT{widen}, v{widen}]
    bias = {bias}
    seed = {seed}
    scale = 1.0 * q_scale * k_scale * factor / (1.0 * divisor)
    out, logsumexp = graphopt::attention(q4, k4, v4, bias, seed, scale, {p}, {flags})
    replace out{narrow}.contiguous()
    backward dy
    dq, dk, dv{ds} = graphopt::{biased}attention_backward(
        dy{widen}, q4, k4, v4, out, logsumexp, bias, seed, scale, {p}, {flags})
    gradient q, kt, v{and_mask} = [dq{narrow}, dk{narrow}.mT, dv{narrow}{dmask}]
)";

struct AttentionForm {
  bool has_heads;
  bool is_safe;
  bool fills;
  bool drops;
  bool trains_bias;
};

// `half` is the type of the graph's half-precision batched products, if it has any. Autocast or the
// model may then compute the softmax in f32, and round its result before or after the dropout.
std::string attention_rule(AttentionForm form, std::string_view half, bool is_first) {
  const auto maybe_cast = [&](const std::string& value, std::string_view dtype) {
    return half.empty() ? value : fmt::format("either({0}, ({0}).to({1}))", value, dtype);
  };
  const std::string masked =
      maybe_cast(form.fills ? "masked_fill(scores, mask, fill)" : "scores + mask", "float32");
  const std::string weights = maybe_cast("weights", half);
  const auto spelled = [](bool flag) { return flag ? "True" : "False"; };
  return fmt::format(
      kAttention, fmt::arg("also", is_first ? "" : "also "),
      fmt::arg("batch", form.has_heads ? "b, h" : "b"),
      fmt::arg("softmax", form.is_safe ? fmt::format("_safe_softmax({}, -1)", masked)
                                       : fmt::format("_softmax({}, -1, _)", masked)),
      fmt::arg("dropped",
               form.drops ? maybe_cast(fmt::format("native_dropout({}, p, True)[0]", weights), half)
                          : weights),
      fmt::arg("mask_condition",
               form.fills
                   ? "fill <= -1"
                   : "mask == None or mask.dtype == q.dtype or (mask.is_floating_point() and "
                     "promote_types(promote_types(mask.dtype, q.dtype), float32) == float32)"),
      fmt::arg("bias", form.fills
                           ? "masked_fill(zeros_like(mask, dtype=q.dtype), mask, fill)"
                           : "mask if mask == None or mask.dtype == q.dtype else mask.to(float32)"),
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

std::string attention_rules(const Graph& graph, const Families& present, bool is_for_gpu) {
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

// The op shares a key's head among queries by itself.
constexpr std::string_view kGroupedHeads = R"(
def repeated(x, b, h, g, s, d): x.unsqueeze(2).expand([b, h, g, s, d]).reshape([b, h * g, s, d])

rule grouped_heads(q, k: [b, h, s, d], v: [b, h, s, d], g: int, is_causal: Any, mask: Tensor?, scale: Scalar?):
    match   _scaled_dot_product_flash_attention_for_cpu(
        q, repeated(k, b, h, g, s, d), repeated(v, b, h, g, s, d), 0.0, is_causal, attn_mask=mask, scale=scale)[0]
    out, logsumexp = _scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)
    replace out
    backward dy
    gradient q, k, v = _scaled_dot_product_flash_attention_for_cpu_backward(
        dy, q, k, v, out, logsumexp, 0.0, is_causal, attn_mask=mask, scale=scale)
)";

// The op gives the gradients for a tangent of 1, since that is all but a factor of them. From bf16,
// autocast or the model put casts around the softmax. In f16 the gradients would underflow before a
// GradScaler's factor reached them.
constexpr std::string_view kProjectedLoss = R"(
{also}rule projected_loss(x: [{rows}, d], w: [d, classes], b: Tensor?, target: int64[n], weight: Tensor?,
                    reduction: int, ignored: int):
    {name} = x @ w + b
    match   y = nll_loss_forward({scores}, target, weight, reduction, ignored)[0]
    where   {dtypes} and not reduction == 0
    where   b == None or (b.shape == [classes] and b.dtype == x.dtype)
    loss, dx, dw, db = graphopt::projected_loss(
        x{slice}.reshape([n, d]), w, b, target, weight, reduction, ignored, {logits})
    replace loss
    backward dy
    row_factors = masked_fill(dy.expand([n]), target == ignored, 0).unsqueeze(1)
    gradient x, w, b = [({dx}).to(x.dtype), (dw * dy).to(x.dtype), (db * dy).to(x.dtype)]
)";

// What the form whose logits are also used elsewhere calls them.
constexpr std::string_view kSharedLogits = "shared";

enum class Logits : uint8_t { Private, WithoutLastToken, Shared };

std::string projected_loss_rule(Logits logits, bool is_bf16, bool is_first) {
  const bool is_sliced = logits == Logits::WithoutLastToken;
  const std::string_view name = logits == Logits::Shared ? kSharedLogits : "logits";
  const std::string_view slice = is_sliced ? "[:, :-1]" : "";
  const std::string scores = fmt::format(
      fmt::runtime(is_bf16 ? "either(_log_softmax({0}.to(float32){1}.reshape([n, "
                             "classes]).to(float32), -1, False), "
                             "_log_softmax({0}{1}.reshape([n, classes]), -1, False).to(float32))"
                           : "_log_softmax({0}{1}.reshape([n, classes]), -1, False)"),
      name, slice);
  return fmt::format(
      kProjectedLoss, fmt::arg("also", is_first ? "" : "also "), fmt::arg("name", name),
      fmt::arg("rows", is_sliced ? "batch, tokens" : "*rows"), fmt::arg("scores", scores),
      fmt::arg("dtypes", is_bf16 ? "x.dtype == bfloat16 and y.dtype == float32"
                                 : "(x.dtype == float32 or x.dtype == float64)"),
      fmt::arg("slice", slice),
      fmt::arg("logits",
               logits == Logits::Shared ? fmt::format("{}.reshape([n, classes])", name) : "None"),
      fmt::arg("dx", is_sliced
                         ? "pad((dx * row_factors).reshape([batch, tokens - 1, d]), [0, 0, 0, 1])"
                         : "(dx * row_factors).reshape(x.shape)"));
}

std::string projected_loss_rules(const Families& present, bool is_for_gpu) {
  std::string text;
  for (const Logits logits : {Logits::Private, Logits::WithoutLastToken, Logits::Shared}) {
    if ((logits == Logits::WithoutLastToken && !present.contains("aten.slice")) ||
        (logits == Logits::Shared && is_for_gpu))
      continue;
    text += projected_loss_rule(logits, false, text.empty());
    if (present.contains("aten._to_copy")) text += projected_loss_rule(logits, true, false);
  }
  return text;
}

// A tied embedding's gradient goes straight into that of its other use.
constexpr std::string_view kEmbeddingGradient = R"(
rule embedding_gradient(x: [count, d], g: [*rows, d], indices, padding: int):
    match   x + embedding_dense_backward(g, indices, count, padding, False)
    in      backward
    where   (x.dtype == float32 or x.dtype == float64) and g.dtype == x.dtype
    replace index_put(x, [indices], masked_fill(g, (indices == padding).unsqueeze(-1), 0), True)
)";

const Value& captured(const Site& site, std::string_view name) {
  const std::vector<Variable>& variables = site.rule->variables;
  const auto slot = std::ranges::find(variables, name, &Variable::name) - variables.begin();
  return *site.bindings[slot]->as<Value*>();
}

// The fused routine holds a block of logits and the weight's gradient instead of all the logits,
// which is less only if there are many rows and classes.
bool saves_memory(const Site& site) {
  constexpr int64_t kRowsHeld = 256;
  constexpr int64_t kFewestClasses = 1024;
  const Shape& weight = captured(site, "w").type().sizes;
  return weight[1].example() >= kFewestClasses &&
         captured(site, "target").type().numel().example() > weight[0].example() + kRowsHeld;
}

bool is_for_gpu(const FusionLimits& limits) {
  return targets::backend_of(*limits.target) == "cuda";
}

// cuDNN would lose a huge but finite mask in its logsumexp, and the own kernel has no tensor cores.
bool is_slower_on_gpu(const Site& site) {
  return is_half(captured(site, "q").type().dtype) &&
         std::ranges::any_of(site.nodes, [](const Node* node) {
           return node->op().family() == "aten.masked_fill" || node->op().family() == "aten.add";
         });
}

// Whether it is a view, or a copy that converts nothing.
bool only_moves(const Node& node) {
  if (!node.op().traits.copy) return node.is_view();
  const TensorType& from = node.call().type("self");
  return from.dtype == node.result()->type().dtype && from.device == node.result()->type().device;
}

// Whether something outside the site reads the value, so that fusing would not remove it.
bool is_needed_outside(const Value& value, const Site& site) {
  std::vector<const Value*> pending = {&value};
  while (!pending.empty()) {
    const Value* next = pending.back();
    pending.pop_back();
    if (next == nullptr || next == site.outputs[0]) continue;
    if (!next->exits().empty()) return true;
    for (const Node* user : next->users()) {
      if (user->phase != value.phase()) continue;
      if (only_moves(*user)) {
        pending.insert(pending.end(), user->results().begin(), user->results().end());
      } else if (std::ranges::count(site.nodes, user) == 0) {
        return true;
      }
    }
  }
  return false;
}

// Whether the site's backward holds only autograd's own derivatives. A tensor's hook would add
// more.
bool has_plain_derivative(const Site& site, const GradientFlow& flow) {
  // For each op in the patterns above, the nodes that autograd adds to backward, one entry each.
  static const std::multimap<std::string_view, std::string_view> steps = {
      {"aten._to_copy", "aten._to_copy"},
      {"aten.mul", "aten.mul"},
      {"aten.div", "aten.div"},
      {"aten.mm", "aten.mm"},
      {"aten.mm", "aten.mm"},
      {"aten.bmm", "aten.bmm"},
      {"aten.bmm", "aten.bmm"},
      {"aten.addmm", "aten.mm"},
      {"aten.addmm", "aten.mm"},
      {"aten.addmm", "aten.sum"},
      {"aten.add", "aten.sum"},
      {"aten.expand", "aten.sum"},
      {"aten.slice", "aten.slice_backward"},
      {"aten._scaled_dot_product_flash_attention_for_cpu",
       "aten._scaled_dot_product_flash_attention_for_cpu_backward"},
      {"aten.masked_fill", "aten.masked_fill"},
      {"aten.native_dropout", "aten.native_dropout_backward"},
      {"aten._softmax", "aten._softmax_backward_data"},
      {"aten._safe_softmax", "aten._softmax_backward_data"},
      {"aten._log_softmax", "aten._log_softmax_backward_data"},
      {"aten.nll_loss_forward", "aten.nll_loss_backward"}};
  std::map<std::string_view, int> allowed;
  for (const Node* node : site.nodes) {
    if (node->op().traits.copy && only_moves(*node)) continue;
    // An operand that was promoted gets its gradient cast back.
    for (const Value* operand : node->operands()) {
      const bool promotes =
          node->op().family() == "aten.add" || node->op().family() == "aten._softmax";
      if (promotes && operand->type().dtype != node->result()->type().dtype)
        ++allowed["aten._to_copy"];
    }
    const auto [first, last] = steps.equal_range(node->op().family());
    for (auto step = first; step != last; ++step) ++allowed[step->second];
  }
  return std::ranges::all_of(derivative_of(site, flow), [&](const Node* node) {
    return only_moves(*node) || --allowed[node->op().family()] >= 0;
  });
}

// The ops that the fusion builds, apart from views and casts.
std::vector<const char*> ops_built_by(std::string_view fusion) {
  if (fusion == "attention") return {"graphopt.attention", "graphopt.attention_backward"};
  if (fusion == "projected_loss") return {"graphopt.projected_row_losses"};
  if (fusion == "embedding_gradient") return {"aten.index_put"};
  return {};
}

// A target that takes one product whole gets the others in that form too.
bool is_wanted_whole(const Node& node, const FusionLimits& limits) {
  const OpTable& ops = node.call().graph().ops();
  return std::ranges::any_of(limits.whole_ops, [&](const std::string& name) {
    if (targets::names(name, node.op())) return true;
    const Op* wanted = targets::is_built_in(*limits.target) ? nullptr : ops.find(name);
    return wanted != nullptr && node.op().traits.matrix_product &&
           (wanted->traits.matrix_product || wanted->family() == "graphopt.matmul");
  });
}

std::string object_for_extensions(const Site& site, const GradientFlow* flow,
                                  const GradientFlow::Region& edited, const FusionLimits& limits) {
  OpTable& ops = site.nodes[0]->call().graph().ops();
  for (const char* name : ops_built_by(site.rule->name)) {
    if (!targets::generates(*limits.target, ops.get(name)))
      return fmt::format("target '{}' does not generate {}", limits.target->name, name);
  }
  std::vector<const Node*> nodes(site.nodes.begin(), site.nodes.end());
  if (flow != nullptr && site.rule->backward)
    std::ranges::copy(derivative_of(site, *flow), std::back_inserter(nodes));
  for (const Node* node : nodes) {
    if (is_wanted_whole(*node, limits)) return fmt::format("{} is wanted whole", describe(*node));
    if (edited.contains(node)) return fmt::format("a rewrite has changed {}", describe(*node));
  }
  return "";
}

}  // namespace

bool is_fusion(std::string_view name) { return std::ranges::count(kFusionNames, name) > 0; }

std::string fusion_rules(const Graph& graph, const FusionLimits& limits) {
  Families present;
  for (const Node* node : graph.nodes()) present.insert(node->op().family());
  std::string text;
  const auto add = [&](const char* name, bool may_match, std::string_view rules) {
    if (may_match && std::ranges::count(limits.disabled, name) == 0) text += rules;
  };
  add("attention", true, attention_rules(graph, present, is_for_gpu(limits)));
  add("grouped_heads",
      present.contains("aten._scaled_dot_product_flash_attention_for_cpu") &&
          present.contains("aten.expand"),
      kGroupedHeads);
  add("projected_loss", present.contains("aten.nll_loss_forward"),
      projected_loss_rules(present, is_for_gpu(limits)));
  add("embedding_gradient", present.contains("aten.embedding_dense_backward"), kEmbeddingGradient);
  return text;
}

std::string object_to_fusion(const Site& site, const GradientFlow* flow,
                             const GradientFlow::Region& edited, const FusionLimits& limits) {
  if (!site.guards.empty()) return "it would not hold for all sizes";
  if (site.rule->name == "projected_loss" && !saves_memory(site)) return "the logits are few";
  if (site.rule->name == "attention" && is_for_gpu(limits) && is_slower_on_gpu(site))
    return "with a mask, products on tensor cores are faster";
  const bool shares_logits =
      std::ranges::count(site.rule->variables, kSharedLogits, &Variable::name) > 0;
  for (const Node* node : site.nodes) {
    const std::string_view family = node->op().family();
    if (shares_logits && (node->op().traits.matrix_product || family == "aten.add")) continue;
    if (!only_moves(*node) && std::ranges::any_of(node->results(), [&](const Value* result) {
          return result != nullptr && is_needed_outside(*result, site);
        })) {
      return fmt::format("{} is also used outside", describe(*node));
    }
  }
  if (std::string reason = object_for_extensions(site, flow, edited, limits); !reason.empty())
    return reason;
  if (site.backward != BackwardPlan::Own) return "";
  if (!gives_every_gradient(site, *flow)) return "a mask or a weight needs a gradient";
  return has_plain_derivative(site, *flow) ? "" : "its backward is not autograd's own";
}

}  // namespace graphopt::rules
