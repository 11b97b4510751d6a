#include "rules/rewrite/rewriter.h"

#include <algorithm>
#include <ranges>

#include "rules/language/evaluator.h"
#include "rules/rewrite/backward_half.h"
#include "rules/rewrite/editing.h"
#include "rules/rewrite/packing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

template <class T>
bool has(const std::vector<T*>& elements, const T* element) {
  return std::ranges::find(elements, element) != elements.end();
}

// The replacement goes after this node.
Node* last_needed(Graph& graph, const Site& site) {
  std::vector<Node*> producers;
  for (const Value* output : site.outputs) producers.push_back(output->producer());
  for (const auto& [slot, input] : site.inputs()) producers.push_back(input->producer());
  return latest(graph, producers);
}

std::vector<Value*> build_replacements(Evaluator& evaluator, const Site& site) {
  std::vector<Value*> values;
  for (const ExprRef& expr : site.rule->replacements) {
    const Arg result = evaluator.evaluate(*expr);
    const size_t count = values.size();
    result.for_each_value([&](Value* value) { values.push_back(value); });
    if (values.size() == count)
      fail("{}: a replacement must be a tensor, and this is {}", expr->location, result);
  }
  if (!values.empty() && values.size() != site.outputs.size()) {
    const auto spell = [](const Value* value) {
      return fmt::format("{}: {}", value->name(), value->type());
    };
    fail("'replace' gives {} values, but the match has {} outputs: {}", values.size(),
         site.outputs.size(), fmt::join(site.outputs | std::views::transform(spell), ", "));
  }
  return values;
}

// Whether one of the nodes reads the value.
bool is_read_by(const Value& value, const std::vector<Node*>& nodes) {
  return std::ranges::any_of(value.users(), [&](const Node* user) { return has(nodes, user); });
}

// The replacement communicates in their place.
void erase_replaced_collectives(Graph& graph, std::vector<Node*> matched) {
  std::erase_if(matched,
                [](const Node* n) { return n->is_erased() || !n->op().traits.collective; });
  sort_by_position(graph, matched);
  for (Node* node : std::views::reverse(matched)) {
    if (node->is_used()) continue;
    std::vector<Node*> producers;
    for (const Value* operand : node->operands()) producers.push_back(operand->producer());
    graph.erase(*node);
    erase_unused(graph, std::move(producers));
  }
}

}  // namespace

std::string Rewriter::object_to(const Site& site) {
  const Rule& rule = *site.rule;
  if (rule.replacements.empty()) {
    return is_saved(*site.outputs[0])
               ? ""
               : fmt::format("backward does not use {}", site.outputs[0]->name());
  }
  for (const Node* node : site.nodes) {
    if (node->op().traits.effectful && !node->op().traits.collective)
      return fmt::format("{} has an effect", describe(*node));
  }
  if (site.outputs.size() > 1) {
    std::vector<Node*> users;
    for (const Value* output : site.outputs)
      std::ranges::copy(output->users(), std::back_inserter(users));
    const std::vector<Node*> dependents =
        dependents_up_to(graph_, users, *last_needed(graph_, site));
    for (const auto& [slot, input] : site.inputs()) {
      if (has(dependents, input->producer()) || has(site.outputs, input)) {
        return fmt::format(
            "'{}' depends on one of the outputs, so the replacement would make a cycle",
            rule.variables[slot].name);
      }
    }
  }
  return rule.backward && flow_ ? object_to_backward(site, *flow_) : "";
}

Rewrite Rewriter::apply(Site site) {
  const Rule& rule = *site.rule;
  const Node& root = *site.outputs[0]->producer();
  const auto context = [&] { return fmt::format("rule '{}' at {}", rule.name, describe(root)); };
  Rewrite rewrite;
  std::vector<Node*> garbage = site.nodes;
  in_context(context, [&] {
    Builder builder(graph_, graph_.next(*last_needed(graph_, site)), root.phase, root.origin);
    builder.set_device(site.outputs[0]->type().device);
    Evaluator evaluator(site.bindings, &builder);
    evaluator.run(rule.steps);
    rewrite.replacements = build_replacements(evaluator, site);
    rewrite.added = builder.added();
    std::ranges::copy(evaluator.needs(), std::back_inserter(site.guards));
    if (rule.backward && flow_)
      rewrite.replaced_backward = replace_backward(graph_, site, *flow_, retyper_, garbage);
    if (!rewrite.replacements.empty()) replace(site, rewrite);
  });
  if (!rule.packed.empty() || !rule.unpacking.empty()) {
    std::ranges::copy(unpack_in_backward(graph_, site, retyper_),
                      std::back_inserter(rewrite.added));
  }
  in_context(context, [&] {
    for (const auto& [condition, what] : site.guards)
      graph_.require(condition, fmt::format("rule '{}' needs {}", rule.name, what));
    retire(site, std::move(garbage), rewrite);
  });
  retyper_.propagate();
  return rewrite;
}

void Rewriter::replace(const Site& site, Rewrite& rewrite) {
  const bool is_forward = site.outputs[0]->phase() == Phase::Forward;
  std::vector<Node*> moved;
  std::vector<Node*> producers;
  for (size_t i = 0; i < site.outputs.size(); ++i) {
    Value* from = site.outputs[i];
    Value* to = rewrite.replacements[i];
    if (from == to) continue;
    std::ranges::copy(move_uses(site, from, to, rewrite), std::back_inserter(moved));
    producers.push_back(to->producer());
    retyper_.changed(*to, from->type(),
                     std::make_shared<const Cause>(site.rule->name, from->name(), to));
    if (!flow_ || !is_forward) continue;
    if (has(rewrite.added, to->producer()) && std::ranges::count(rewrite.replacements, to) == 1) {
      flow_->transfer(*from, *to, site.nodes);
    } else {
      flow_->forget(*to);
    }
  }
  if (flow_ && is_forward) flow_->merge(site.nodes, rewrite.added);

  // With several outputs, one may have been used before the inputs of another were there.
  const Node* last = latest(graph_, producers);
  if (last == nullptr) return;
  Node* after = graph_.next(*last);
  for (Node* node : dependents_up_to(graph_, moved, *last)) {
    if (has(rewrite.added, node)) fail("the replacement would depend on itself");
    graph_.move(*node, after);
  }
}

// Returns the nodes that now read `to`.
std::vector<Node*> Rewriter::move_uses(const Site& site, Value* from, Value* to,
                                       const Rewrite& rewrite) {
  const bool unpacks = !site.rule->unpacking.empty() || !site.rule->packed.empty();
  // When an op is only put after a value, the derivative of its producer still needs the value.
  const bool appends =
      is_read_by(*from, rewrite.added) && same_example_shape(from->type(), to->type());
  if (from->phase() == Phase::Forward && (unpacks || appends))
    sink_to_backward(graph_, forward_views_of(*from));
  const int64_t sequence = from->producer()->origin.sequence;
  std::vector<Node*> users = users_of(*from);
  std::erase_if(users, [&](const Node* user) {
    const bool is_derivative = sequence >= 0 && user->origin.sequence == sequence;
    const bool keeps_old = user->phase != from->phase() && (unpacks || (appends && is_derivative));
    return keeps_old || has(rewrite.added, user);
  });
  for (Node* user : users) redirect(*user, from, to);
  for (const int exit : std::vector(from->exits())) graph_.set_exit_value(exit, to);
  return users;
}

// What is left of the match runs in backward, if only backward needs it.
void Rewriter::retire(const Site& site, std::vector<Node*> garbage, Rewrite& rewrite) {
  garbage.insert(garbage.end(), rewrite.added.begin(), rewrite.added.end());
  erase_unused(graph_, std::move(garbage));
  erase_replaced_collectives(graph_, site.nodes);
  std::erase_if(rewrite.added, [](const Node* node) { return node->is_erased(); });
  if (rewrite.replacements.empty()) return;
  std::vector<Node*> left;
  for (Node* node : site.nodes) {
    if (node->is_erased()) continue;
    left.push_back(node);
    for (const Value* result : node->results()) {
      if (result != nullptr) std::ranges::copy(forward_views_of(*result), std::back_inserter(left));
    }
  }
  rewrite.recomputed = std::ranges::count_if(sink_to_backward(graph_, left),
                                             [](const Node* node) { return !node->is_view(); });

  for (Node* node : site.nodes) {
    if (node->is_erased() || !node->op().traits.random || !node->op().is_torch_builtin()) continue;
    const Node* last = latest(graph_, rewrite.added);
    const std::vector<Node*> dependents =
        last != nullptr ? dependents_up_to(graph_, {node}, *last) : std::vector<Node*>();
    if (std::ranges::none_of(rewrite.added,
                             [&](const Node* added) { return has(dependents, added); })) {
      fail(
          "the random numbers of {} are still needed, and are not those that the replacement uses\n"
          "  help: capture them, or give the rule a 'backward'",
          describe(*node));
    }
  }
}

}  // namespace graphopt::rules
