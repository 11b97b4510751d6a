#include "report/graph_survey.h"

#include <algorithm>
#include <ranges>

#include "support/format.h"
#include "targets/kernels.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

bool is_fallback(const Node& node, const Target& target) {
  return node.is_opaque && node.op().is_torch_builtin() && !targets::takes_whole(target, node);
}

}  // namespace

void survey_input(const Graph& graph, Report& report) {
  for (const Node* node : graph.nodes()) {
    ++(node->phase == Phase::Forward ? report.forward_nodes : report.backward_nodes);
    if (node->has_recorded_types) report.recorded_types.push_back(describe(*node));
  }
}

void survey_result(const Graph& graph, const Target& target, Report& report) {
  for (const Input& input : graph.inputs())
    report.weight_bytes += input.weight ? std::ssize(*input.weight) : 0;
  for (const Node* node : graph.nodes()) {
    if (!node->is_opaque) continue;
    if (const auto function = targets::function_for(target, *node)) {
      ++report.native_kernels[function->symbol];
      continue;
    }
    auto& counts = !node->op().is_torch_builtin() ? report.custom_ops
                   : is_fallback(*node, target)   ? report.fallbacks
                                                  : report.native_ops;
    ++counts[short_op_name(node->op())];
    if (&counts == &report.custom_ops)
      report.custom_schemas[node->op().name()] = node->op().schema.text;
    if (&counts == &report.fallbacks) report.fallback_nodes.push_back(describe(*node));
  }
  for (const Value* saved : graph.saved()) {
    if (saved->kind() == Value::Kind::Input) continue;
    ++report.saved_tensors;
    report.saved_bytes += saved->type().bytes().example();
  }
}

void refuse_fallbacks(const Graph& graph, const Target& target) {
  std::map<std::string, std::string> first_uses;
  for (const Node* node : graph.nodes()) {
    if (is_fallback(*node, target)) first_uses.emplace(node->op().name(), describe(*node));
  }
  if (first_uses.empty()) return;
  fail<UnsupportedError>(
      "fallback is off, but only libtorch can run these:\n  {}\n  help: allow fallback, or replace "
      "them by a rule",
      fmt::join(std::views::values(first_uses), "\n  "));
}

void survey_rules(const std::vector<RuleReport>& rules, const CompileOptions& options,
                  Report& report) {
  report.rules = rules;
  for (RuleReport& rule : report.rules) {
    const auto expected = options.expect.find(rule.name);
    if (expected != options.expect.end() && expected->second != rule.hits) {
      std::string notes;
      for (const std::string& miss : rule.misses) notes += "\n  note: " + miss;
      fail<CheckError>("{}rule '{}' was expected to apply {} times, but applied {} times{}",
                       rule.location.empty() ? "" : rule.location + ": ", rule.name,
                       expected->second, rule.hits, rule.hits < expected->second ? notes : "");
    }
    if (std::ranges::count(options.explain, rule.name) == 0) rule.misses.clear();
  }
}

}  // namespace graphopt
