#include "rules/rewrite/new_gradients.h"

#include <algorithm>

#include "autodiff/backward.h"
#include "autodiff/derivative.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Values = std::unordered_set<const Value*>;

// The values that a gradient would reach from `ends`, through the nodes that `passes` accepts.
Values reached_from(std::vector<Value*> ends, const std::function<bool(const Node&)>& passes) {
  Values reached;
  while (!ends.empty()) {
    const Value* value = ends.back();
    ends.pop_back();
    if (!autodiff::is_differentiable(value->type().dtype) || !reached.insert(value).second)
      continue;
    if (const Node* node = value->producer(); node != nullptr && passes(*node))
      std::ranges::copy(node->operands(), std::back_inserter(ends));
  }
  return reached;
}

// An input may need a gradient and get none from the model as it is.
bool needs_gradient(const Graph& graph, Value* value, const GradientFlow& flow) {
  const std::optional<std::vector<bool>> is_frozen = autodiff::frozen_inputs(graph);
  return std::ranges::any_of(reached_from({value}, autodiff::passes_gradient), [&](const Value* x) {
    return x->kind() == Value::Kind::Input &&
           (!flow.is_constant(*x) || (is_frozen && !(*is_frozen)[x->index()]));
  });
}

bool replacement_reaches(const Value* value, const Rehearsal& rehearsal) {
  const auto passes = [&](const Node& node) {
    return std::ranges::count(rehearsal.nodes, &node) > 0 && autodiff::passes_gradient(node) &&
           !autodiff::is_opaque(node.op());
  };
  return reached_from(rehearsal.replacements, passes).contains(value);
}

}  // namespace

std::string object_to_new_gradient(const Site& site, const GradientFlow& flow,
                                   const std::function<Rehearsal&()>& rehearse) {
  const Rule& rule = *site.rule;
  if (rule.is_built_in || rule.in_backward || !rule.unpacking.empty()) return "";
  // Where the model detaches, it would do so with the replacement too.
  const GradientFlow::Region inside(site.nodes.begin(), site.nodes.end());
  const Values reached = reached_from(site.outputs, [&](const Node& node) {
    return inside.contains(&node) && !node.op().traits.factory;
  });
  const bool has_tangent = std::ranges::any_of(
      site.outputs, [&](const Value* output) { return !flow.parts(*output).empty(); });
  for (const auto& [slot, input] : site.inputs()) {
    const auto is_reached = [&](const auto& other) {
      return other.first == slot && reached.contains(other.second);
    };
    if (std::ranges::any_of(site.inputs(), is_reached) ||
        (!rule.backward && has_tangent && flow.total(*input) != nullptr) ||
        !autodiff::is_differentiable(input->type().dtype) ||
        !needs_gradient(site.outputs[0]->producer()->call().graph(), input, flow))
      continue;
    if (rule.backward
            ? std::ranges::count(rule.backward->gradients, slot, &BackwardHalf::Gradient::of) > 0
            : replacement_reaches(input, rehearse())) {
      return fmt::format(
          "the pattern passes no gradient to '{}', so the model's backward has no place for the "
          "one that the rule gives it",
          rule.variables[slot].name);
    }
  }
  return "";
}

}  // namespace graphopt::rules
