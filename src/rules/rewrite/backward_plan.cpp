#include "rules/rewrite/backward_plan.h"

#include <algorithm>
#include <ranges>
#include <unordered_set>

#include "autodiff/derivative.h"
#include "rules/rewrite/backward_half.h"
#include "rules/rewrite/same_values.h"
#include "rules/rewrite/site_gradients.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

bool is_custom(const Node* node) {
  return !node->op().is_torch_builtin() && !node->op().is_internal();
}

bool is_made_by_factory(const Value& value) {
  return value.producer() != nullptr && value.producer()->op().traits.factory;
}

// The replacement's nodes that a gradient would pass through, with the operands that it goes on to.
std::vector<Derivation> differentiated_nodes(const Rehearsal& rehearsal, const GradientFlow* flow) {
  const std::unordered_set<const Node*> is_new(rehearsal.nodes.begin(), rehearsal.nodes.end());
  std::unordered_set<const Value*> tracked;
  const auto is_tracked = [&](const Value* value) {
    if (value == nullptr || !autodiff::is_differentiable(value->type().dtype)) return false;
    if (is_new.contains(value->producer())) return tracked.contains(value);
    return flow == nullptr || !flow->is_known(*value) || flow->total(*value) != nullptr;
  };
  for (const Node* node : rehearsal.nodes) {
    if (autodiff::passes_gradient(*node) && std::ranges::any_of(node->operands(), is_tracked))
      tracked.insert(node->results().begin(), node->results().end());
  }
  std::unordered_set<const Value*> reached(rehearsal.replacements.begin(),
                                           rehearsal.replacements.end());
  std::vector<Derivation> found;
  for (const Node* node : std::views::reverse(rehearsal.nodes)) {
    Derivation derivation{*node};
    for (Value* result : node->results()) {
      const bool is_reached = rehearsal.replacements.empty() || reached.contains(result);
      // On trial, any tensor of the right type can stand for a gradient.
      derivation.tangents.push_back(is_reached && is_tracked(result) ? result : nullptr);
    }
    if (std::ranges::none_of(derivation.tangents, std::identity())) continue;
    for (const Value* operand : node->operands()) {
      derivation.is_wanted.push_back(is_tracked(operand));
      reached.insert(operand);
    }
    found.push_back(std::move(derivation));
  }
  return found;
}

class Planner {
 public:
  Planner(Site& site, const GradientFlow* flow, Rehearsal& rehearsal)
      : site_(site),
        flow_(flow),
        rehearsal_(rehearsal),
        graph_(rehearsal.builder.graph()),
        derivations_(differentiated_nodes(rehearsal, flow)) {}

  std::string run() {
    site_.backward = BackwardPlan::Kept;
    if (has_opaque_op()) return "";
    std::string reason = object_to_model();
    if (reason.empty()) reason = object_to_replacement();
    if (reason.empty()) site_.backward = BackwardPlan::Derived;
    if (reason.empty() || stands_for_the_same_value()) return "";
    // If it cannot be built, the rewrite itself says why. In a group it may yet be.
    if (rehearsal_.replacements.empty() && !site_.rule->is_in_group) return "";
    return reason + ", and the model's backward would be wrong for a replacement with other values";
  }

 private:
  [[nodiscard]] bool has_opaque_op() const {
    if (rehearsal_.replacements.empty() && rehearsal_.last_op != nullptr &&
        autodiff::is_opaque(*rehearsal_.last_op))
      return true;
    return std::ranges::any_of(derivations_, [](const Derivation& derivation) {
      return autodiff::is_opaque(derivation.node.op());
    });
  }

  [[nodiscard]] bool keeps_types() const {
    return std::ranges::equal(site_.outputs, rehearsal_.replacements, same_example_shape,
                              &Value::type, &Value::type);
  }

  std::string object_to_model() {
    if (flow_ == nullptr) return "the backward of a branch cannot be derived again";
    if (!graph_.opset.empty()) return "the graph's backward has been optimized already";
    std::string reason = object_to_unknown_flow(site_, *flow_);
    if (reason.empty()) reason = object_to_stopped_gradient(site_, *flow_);
    for (const Node* node : site_.nodes) {
      if (!reason.empty()) break;
      reason = flow_->is_in_block(*node)
                   ? fmt::format("another rule has given {} its backward", describe(*node))
                   : object_to_derivative(*node);
    }
    return reason;
  }

  // A tensor's hook is a part of its producer's derivative, and would be lost with that.
  std::string object_to_derivative(const Node& node) {
    // Ranks that each hold the whole loss differentiate collectives in another way, but not those
    // that split or join a tensor.
    if (is_custom(&node) && !(node.op().traits.collective && keeps_types())) return "";
    Derivation derivation{node};
    std::map<const Value*, const Value*> leaves;
    for (const Value* result : node.results()) {
      const Node* total = result != nullptr ? flow_->total(*result) : nullptr;
      derivation.tangents.push_back(total != nullptr ? total->result() : nullptr);
      if (total != nullptr) leaves[total->result()] = total->result();
    }
    const std::vector<Node*> captured = flow_->derivative(node);
    if (leaves.empty() || (find_foreign_step(captured, {}) == nullptr && !is_custom(&node)))
      return "";
    const std::vector<Value*> parts = parts_given_by(node);
    for (const Value* part : parts) derivation.is_wanted.push_back(part != nullptr);
    const auto first_new = std::ssize(rehearsal_.builder.added());
    std::vector<Value*> gradients;
    try {
      gradients = autodiff::derive(rehearsal_.builder, derivation);
    } catch (const UnsupportedError&) {
      return fmt::format("the backward of {} cannot be checked", describe(node));
    }
    const std::vector<Node*>& added = rehearsal_.builder.added();
    if (find_foreign_step(captured, {added.begin() + first_new, added.end()}) == nullptr) return "";

    // Tracing may just have spelled the derivative with other ops.
    std::vector<std::pair<Value*, Value*>> pairs;
    for (size_t i = 0; const Value* operand : node.operands()) {
      leaves[operand] = operand;
      // A gradient of zero is the same with a hook and without.
      if (parts[i] != nullptr && gradients[i] != nullptr && !is_made_by_factory(*gradients[i]))
        pairs.emplace_back(parts[i], gradients[i]);
      ++i;
    }
    if (!pairs.empty() && have_same_values(graph_, pairs, leaves)) return "";
    return fmt::format("the backward of {} is not autograd's own", describe(node));
  }

  // For each operand, the model's gradient from this use of it; or null.
  [[nodiscard]] std::vector<Value*> parts_given_by(const Node& node) const {
    std::vector<Value*> given;
    for (const Value* operand : node.operands()) {
      const std::vector<GradientFlow::Part>& parts = flow_->parts(*operand);
      const auto next = std::ranges::find_if(parts, [&](const GradientFlow::Part& part) {
        return part.use == &node && std::ranges::count(given, part.tap->result()) == 0;
      });
      given.push_back(next != parts.end() ? next->tap->result() : nullptr);
    }
    return given;
  }

  std::string object_to_replacement() {
    // In a group the operands may yet change, and whatever fails then is an error.
    if (site_.rule->is_in_group) return "";
    for (const Derivation& derivation : derivations_) {
      try {
        autodiff::derive(rehearsal_.builder, derivation);
      } catch (const UnsupportedError& error) {
        const std::string_view message = error.what();
        return fmt::format("{} cannot be differentiated ({})", short_op_name(derivation.node.op()),
                           message.substr(0, message.find('\n')));
      } catch (const InputError&) {
        break;  // The rewrite itself fails in the same way, and says where.
      }
    }
    return "";
  }

  // A custom op cannot be run here, so it is taken at the rule's word.
  bool stands_for_the_same_value() {
    if (!keeps_types()) return false;
    if (std::ranges::any_of(site_.nodes, is_custom) ||
        std::ranges::any_of(rehearsal_.nodes, is_custom))
      return true;
    std::map<const Value*, const Value*> leaves;
    for (const Value* operand : outside_operands(site_)) {
      if (operand->kind() != Value::Kind::Constant) leaves[operand] = operand;
    }
    for (const auto& [slot, twin] : site_.twins) leaves[twin] = site_.bindings[slot]->as<Value*>();
    std::vector<std::pair<Value*, Value*>> pairs;
    for (size_t i = 0; i < site_.outputs.size(); ++i)
      pairs.emplace_back(site_.outputs[i], rehearsal_.replacements[i]);
    return have_same_values(graph_, pairs, leaves);
  }

  Site& site_;
  const GradientFlow* flow_;
  Rehearsal& rehearsal_;
  Graph& graph_;
  std::vector<Derivation> derivations_;
};

}  // namespace

std::string plan_backward(Site& site, const GradientFlow* flow,
                          const std::function<Rehearsal&()>& rehearse) {
  const Rule& rule = *site.rule;
  if (flow != nullptr && !(rule.is_built_in && !rule.backward)) {
    if (std::string reason = object_to_twins(site, *flow); !reason.empty()) return reason;
  }
  if (rule.backward) {
    site.backward = BackwardPlan::Own;
    return flow != nullptr ? object_to_backward(site, *flow)
                           : "the backward of a branch cannot take a rule's own";
  }
  if (rule.is_built_in || rule.in_backward || !rule.unpacking.empty()) {
    site.backward = BackwardPlan::Kept;
    return "";
  }
  return Planner(site, flow, rehearse()).run();
}

}  // namespace graphopt::rules
