#include "rules/rewrite/backward_half.h"

#include <algorithm>
#include <map>

#include "autodiff/backward.h"
#include "autodiff/derivative.h"
#include "rules/language/evaluator.h"
#include "rules/rewrite/site_gradients.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Part = GradientFlow::Part;
using Region = GradientFlow::Region;

// Whether the rule differentiates only what it puts after the matched values, and leaves them their
// own backward.
bool only_appends(const Site& site) {
  const Rule& rule = *site.rule;
  return std::ranges::count(rule.captures, rule.backward->gradients.front().of) == 0;
}

// A tensor that the rule must give a gradient, with the type that backward has for that so far.
struct Receiver {
  Value* value;
  TensorType old_type;
};

// By slot. A capture stands in for its twins.
std::map<int, Receiver> receivers_of(const Site& site, const GradientFlow& flow) {
  std::map<int, Receiver> receivers;
  if (only_appends(site)) {
    for (size_t i = 0; Value* output : site.outputs) {
      const int slot = site.rule->patterns.at(i++)->slot;
      if (const Node* total = flow.total(*output))
        receivers.emplace(slot, Receiver{output, total->result()->type()});
    }
    return receivers;
  }
  const Region region = flow.region(site.nodes).value_or(Region());
  for (const auto& [slot, input] : site.inputs()) {
    if (gets_gradient_from(*input, region, flow))
      receivers.emplace(slot, Receiver{input, flow.parts(*input)[0].tap->result()->type()});
  }
  return receivers;
}

// As autograd does, it casts the gradient to the tensor's dtype.
Value* given_gradient(Builder& builder, Site& site, int slot, const TensorType& type) {
  const std::vector<BackwardHalf::Gradient>& gradients = site.rule->backward->gradients;
  const std::string& name = site.rule->variables.at(slot).name;
  const auto given = std::ranges::find(gradients, slot, &BackwardHalf::Gradient::of);
  if (given == gradients.end() || site.bindings[given->value]->is_none()) {
    fail("the model needs the gradient of '{0}'\n  help: add 'gradient {0} = ...' to the rule",
         name);
  }
  const Arg& arg = *site.bindings[given->value];
  if (!arg.is<Value*>()) fail("the gradient of '{}' must be a tensor, but is {}", name, arg);
  Value* value = arg.as<Value*>();
  const Condition fits = same(value->type().sizes, type.sizes);
  if (!fits.example()) fail("'{}' is {}, but its gradient is {}", name, type, value->type());
  site.guards.push_back({fits, fmt::format("the gradient of '{}' to have its sizes", name)});
  return autodiff::cast_like(builder, value, type);
}

std::string object_to_hidden_gradients(const Site& site, const GradientFlow& flow,
                                       const Region& region) {
  const auto inputs = site.inputs();
  for (const auto& [slot, input] : inputs) {
    if (!site.bindings[slot]->is<Value*>() && !flow.parts(*input).empty())
      return fmt::format("{} needs a gradient, but is captured in a list", input->name());
    if (region.contains(input->producer()))
      return fmt::format("{} is both captured and computed by the match", input->name());
  }
  const auto is_from_outside = [&](const Part& part) { return !region.contains(part.use); };
  for (const Node* node : site.nodes) {
    for (const Value* result : node->results()) {
      if (result == nullptr || std::ranges::count(site.outputs, result) > 0 ||
          std::ranges::none_of(flow.parts(*result), is_from_outside))
        continue;
      return fmt::format(
          "the result of {} gets a gradient from outside the match, so it must be one of the "
          "outputs",
          describe(*node));
    }
  }
  for (const Value* operand : outside_operands(site)) {
    if (std::ranges::count(inputs, operand, &std::pair<int, Value*>::second) == 0 &&
        gets_gradient_from(*operand, region, flow))
      return fmt::format("{} needs a gradient, but the rule does not capture it", operand->name());
  }
  return "";
}

}  // namespace

std::string object_to_backward(const Site& site, const GradientFlow& flow) {
  const Site outputs_alone = {.rule = site.rule, .outputs = site.outputs};
  std::string reason = object_to_unknown_flow(only_appends(site) ? outputs_alone : site, flow);
  if (!reason.empty()) return reason + ", so the rule's own backward cannot be used";
  if (only_appends(site)) return "";
  const std::optional<Region> region = flow.region(site.nodes);
  if (!region) return "it covers only part of what another rule made, which has one backward";
  reason = object_to_stopped_gradient(site, flow);
  return reason.empty() ? object_to_hidden_gradients(site, flow, *region) : reason;
}

bool gives_every_gradient(const Site& site, const GradientFlow& flow) {
  return std::ranges::all_of(receivers_of(site, flow), [&](const auto& receiver) {
    return std::ranges::count(site.rule->backward->gradients, receiver.first,
                              &BackwardHalf::Gradient::of) > 0;
  });
}

std::vector<Node*> add_own_backward(Site& site, const std::vector<Value*>& replacements,
                                    GradientFlow& flow, bool keeps_old_types) {
  const BackwardHalf& half = *site.rule->backward;
  if (half.tangents.size() != site.outputs.size()) {
    fail("'backward' names {} gradients, but {} values are replaced", half.tangents.size(),
         site.outputs.size());
  }
  const std::map<int, Receiver> receivers = receivers_of(site, flow);
  const Region inside = only_appends(site) ? Region() : flow.region(site.nodes).value_or(Region());
  std::vector<Value*> tangents;
  for (size_t i = 0; i < site.outputs.size(); ++i) {
    flow.move_parts(*site.outputs[i], *replacements[i], inside);
    const std::vector<Part>& parts = flow.parts(*replacements[i]);
    tangents.push_back(
        parts.empty() ? nullptr : flow.gather(*replacements[i], parts[0].tap->result()->type()));
  }
  if (std::ranges::none_of(tangents, std::identity())) return {};

  Builder builder =
      flow.builder_after(tangents, autodiff::derivative_origin(*site.outputs[0]->producer()));
  for (size_t i = 0; i < tangents.size(); ++i) {
    site.bindings[half.tangents[i]] =
        tangents[i] != nullptr ? tangents[i] : autodiff::zeros_of(builder, site.outputs[i]->type());
  }
  Evaluator evaluator(site.bindings, &builder);
  evaluator.run(half.steps);
  std::ranges::copy(evaluator.needs(), std::back_inserter(site.guards));
  for (const auto& [slot, receiver] : receivers) {
    const TensorType& type = keeps_old_types ? receiver.old_type : receiver.value->type();
    flow.add_part(*receiver.value, *replacements[0]->producer(),
                  given_gradient(builder, site, slot, type));
  }
  return builder.added();
}

}  // namespace graphopt::rules
