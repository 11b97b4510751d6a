#include "rules/standard_survey.h"

#include <unordered_set>

#include "rules/match/matcher.h"
#include "rules/match/node_index.h"

namespace graphopt::rules {
namespace {

// A rule must do something, but these are only matched.
constexpr std::string_view kRules = R"(
rule rms_norm(x, w: Tensor?, eps: Scalar):
    match std::rms_norm(x, w, eps)
    recompute
rule add_rms_norm(x, residual, w: Tensor?, eps: Scalar):
    match std::add_rms_norm(x, residual, w, eps)
    recompute
rule layer_norm(x, w: Tensor?, b: Tensor?, eps: Scalar):
    match std::layer_norm(x, w, b, eps)
    recompute
rule add_layer_norm(x, residual, w: Tensor?, b: Tensor?, eps: Scalar):
    match std::add_layer_norm(x, residual, w, b, eps)
    recompute
rule swiglu(gate, up):
    match std::swiglu(gate, up)
    recompute
rule geglu(gate, up, approximate: Any):
    match std::geglu(gate, up, approximate)
    recompute
rule rotary(x, cos, sin, interleaved: Any):
    match std::rotary(x, cos, sin, interleaved)
    recompute
rule rotary_qk(q, k, cos, sin, interleaved: Any):
    match std::rotary_qk(q, k, cos, sin, interleaved)
    recompute
rule attention(q, k, v, mask: Tensor?, scale: Scalar, is_causal: Any):
    match std::attention(q, k, v, mask, scale, is_causal)
    recompute
rule linear_cross_entropy(x, w, b: Tensor?, target, ignored: int, reduction: int):
    match std::linear_cross_entropy(x, w, b, target, ignored, reduction)
    recompute
)";

int64_t count_sites(const Rule& rule, NodeIndex& index) {
  Matcher matcher(rule, [](Site&) { return std::string(); }, false);
  std::unordered_set<const Node*> taken;
  int64_t count = 0;
  index.search(rule, false, [&](const Node& node) {
    for (Value* root : node.results()) {
      if (node.phase != Phase::Forward || taken.contains(&node) || root == nullptr) continue;
      if (const std::optional<Site> site = matcher.match(root)) {
        taken.insert(site->nodes.begin(), site->nodes.end());
        ++count;
      }
    }
  });
  return count;
}

}  // namespace

std::vector<std::pair<std::string, int64_t>> count_standard_patterns(const Graph& graph) {
  NodeIndex index;
  for (Node* node : graph.nodes()) index.add(node);
  std::vector<std::pair<std::string, int64_t>> counts;
  for (const Entry& entry : parse_rules(kRules, "<built-in rules>", graph.ops())) {
    if (const int64_t count = count_sites(entry.rules[0], index); count > 0)
      counts.emplace_back("std::" + entry.name, count);
  }
  return counts;
}

}  // namespace graphopt::rules
