#include "rules/rewrite/site_gradients.h"

#include <algorithm>
#include <map>

#include "rules/match/readings.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Region = GradientFlow::Region;

// Whether the model computes the node under no_grad, from a tensor that needs a gradient.
bool is_under_no_grad(const Node& node, const GradientFlow& flow) {
  // A factory reads no elements.
  if (node.op().traits.detaches || node.op().traits.factory || flow.is_in_block(node)) return false;
  const auto has_parts = [&](const Value* value) {
    return value != nullptr && !flow.parts(*value).empty();
  };
  return node.result() != nullptr && is_float(node.result()->type().dtype) &&
         flow.is_known(*node.result()) && std::ranges::none_of(node.results(), has_parts) &&
         std::ranges::any_of(node.operands(), has_parts);
}

bool detaches_gradient(const Node& node, const GradientFlow& flow) {
  return node.op().traits.detaches && !flow.is_constant(*source_of(node));
}

std::vector<Node*> steps_to_twin(const Site& site, int slot, Value* twin) {
  std::vector<Node*> steps;
  static_cast<void>(Reader(true).are_equivalent(site.bindings[slot]->as<Value*>(), twin, steps));
  return steps;
}

// These only lay a gradient out, convert it, or undo a broadcast, which depends on the sizes.
bool is_bookkeeping(const Node& node) {
  const Op& op = node.op();
  return op.traits.view || op.traits.copy || op.traits.factory || op.is_internal() ||
         node.operands().empty() || op.family() == "aten.sum";
}

}  // namespace

std::vector<Value*> outside_operands(const Site& site) {
  const Region inside(site.nodes.begin(), site.nodes.end());
  std::vector<Value*> operands;
  for (const Node* node : site.nodes) {
    std::ranges::copy_if(node->operands(), std::back_inserter(operands), [&](const Value* operand) {
      return !inside.contains(operand->producer());
    });
  }
  return operands;
}

bool may_pass_gradient(const Site& site, const GradientFlow& flow) {
  const auto is_constant = [&](const Value* value) { return flow.is_constant(*value); };
  if (std::ranges::all_of(site.outputs, is_constant)) return false;
  const auto is_unknown = [&](const Value* value) { return value && !flow.is_known(*value); };
  return std::ranges::any_of(site.outputs,
                             [&](const Value* output) { return !flow.parts(*output).empty(); }) ||
         std::ranges::any_of(site.nodes, [&](const Node* node) {
           return std::ranges::any_of(node->results(), is_unknown);
         });
}

std::string object_to_unknown_flow(const Site& site, const GradientFlow& flow) {
  std::vector<Node*> nodes = site.nodes;
  for (const auto& [slot, twin] : site.twins)
    std::ranges::copy(steps_to_twin(site, slot, twin), std::back_inserter(nodes));
  std::vector<Value*> values = site.outputs;
  std::ranges::copy(outside_operands(site), std::back_inserter(values));
  for (const Node* node : nodes) std::ranges::copy(node->results(), std::back_inserter(values));
  for (const Value* value : values) {
    if (value != nullptr && !flow.is_known(*value))
      return fmt::format("the gradient of {} cannot be found in backward", value->name());
  }
  return "";
}

std::string object_to_stopped_gradient(const Site& site, const GradientFlow& flow) {
  // A rule for a module stands for all of the module, whatever that does inside.
  if (site.rule->target != Rule::Target::Pattern) return "";
  int named_detaches = 0;
  for (const ExprRef& pattern : site.rule->patterns)
    pattern->visit([&](const Expr& expr) { named_detaches += expr.calls("aten.detach") ? 1 : 0; });
  for (const Node* node : site.nodes) {
    if (is_under_no_grad(*node, flow) || (detaches_gradient(*node, flow) && --named_detaches < 0))
      return fmt::format("the model does not differentiate {}", describe(*node));
  }
  return "";
}

std::string object_to_twins(const Site& site, const GradientFlow& flow) {
  for (const auto& [slot, twin] : site.twins) {
    const Value& captured = *site.bindings[slot]->as<Value*>();
    const auto gets_none = [&](const Value& x) {
      return flow.is_known(x) && flow.parts(x).empty();
    };
    if (gets_none(captured) && gets_none(*twin)) continue;
    for (const Node* step : steps_to_twin(site, slot, twin)) {
      if (!is_under_no_grad(*step, flow) && !detaches_gradient(*step, flow)) continue;
      return fmt::format("'{}' is computed twice, and {} may give the two different gradients",
                         site.rule->variables[slot].name, describe(*step));
    }
  }
  return "";
}

bool gets_gradient_from(const Value& value, const Region& region, const GradientFlow& flow) {
  return std::ranges::any_of(flow.parts(value),
                             [&](const auto& part) { return region.contains(part.use); });
}

std::vector<const Node*> derivative_of(const Site& site, const GradientFlow& flow) {
  const Region region = flow.region(site.nodes).value_or(Region());
  Region seen;
  for (const auto& [slot, input] : site.inputs()) {
    for (const GradientFlow::Part& part : flow.parts(*input)) {
      if (region.contains(part.use)) seen.insert(part.tap);
    }
  }
  std::vector<const Node*> found;
  for (const Value* output : site.outputs) {
    if (const Node* total = flow.total(*output)) found.push_back(total);
  }
  for (size_t next = 0; next < found.size(); ++next) {
    for (const Value* result : found[next]->results()) {
      if (result == nullptr) continue;
      std::ranges::copy_if(result->users(), std::back_inserter(found),
                           [&](const Node* user) { return seen.insert(user).second; });
    }
  }
  return found;
}

const Node* find_foreign_step(const std::vector<Node*>& captured,
                              const std::vector<Node*>& derived) {
  std::map<std::string_view, int> unmatched;
  for (const Node* node : derived) ++unmatched[node->op().family()];
  for (const Node* node : captured) {
    if (!is_bookkeeping(*node) && --unmatched[node->op().family()] < 0) return node;
  }
  const auto extra = std::ranges::find_if(derived, [&](const Node* node) {
    return node->op().traits.collective && unmatched[node->op().family()] > 0;
  });
  return extra != derived.end() ? *extra : nullptr;
}

}  // namespace graphopt::rules
