#include "rules/builtin/fusions.h"

#include <algorithm>
#include <map>
#include <set>

#include "rules/builtin/attention_rules.h"
#include "rules/builtin/loss_rules.h"
#include "rules/rewrite/backward_half.h"
#include "rules/rewrite/site_gradients.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt::rules {
namespace {

using Families = std::set<std::string_view>;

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

bool shares_logits(const Site& site) {
  return std::ranges::count(site.rule->variables, kSharedLogits, &Variable::name) > 0;
}

// The fused routine holds a block of logits and the weight's gradient instead of all the logits,
// which is less only if there are many rows and classes. Logits that others use cannot be
// overwritten, so the unfused loss then needs two tensors of their size.
bool saves_memory(const Site& site) {
  constexpr int64_t kRowsHeld = 256;
  constexpr int64_t kFewestClasses = 1024;
  const Shape& weight = captured(site, "w").type().sizes;
  return weight[1].example() >= kFewestClasses &&
         captured(site, "target").type().numel().example() * (shares_logits(site) ? 2 : 1) >
             weight[0].example() + kRowsHeld;
}

bool is_for_gpu(const FusionLimits& limits) {
  return targets::backend_of(*limits.target) == "cuda";
}

// cuDNN would lose a huge but finite mask in its logsumexp, and the own kernel has no tensor cores.
bool is_slower_on_gpu(const Site& site) {
  return is_half(captured(site, "v").type().dtype) &&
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
    if (next == nullptr || next == site.outputs.back()) continue;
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
  // An earlier output is also used inside the site, so it has two gradients to add up.
  allowed["aten.add"] += static_cast<int>(site.outputs.size()) - 1;
  const auto derivative = derivative_of(site, flow);
  // torch.compile traces backward under autocast too, which casts a product's factors and result.
  for (const Node* node : derivative) {
    if (node->op().traits.matrix_product && is_half(node->result()->type().dtype))
      allowed["aten._to_copy"] += 3;
  }
  return std::ranges::all_of(derivative, [&](const Node* node) {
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
  for (const Node* node : site.nodes) {
    const std::string_view family = node->op().family();
    if (shares_logits(site) && (node->op().traits.matrix_product || family == "aten.add")) continue;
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
