#include "rules/rewrite/rewriter.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "rules/language/evaluator.h"
#include "rules/rewrite/backward_half.h"
#include "rules/rewrite/backward_plan.h"
#include "rules/rewrite/editing.h"
#include "rules/rewrite/kept_backward.h"
#include "rules/rewrite/new_gradients.h"
#include "rules/rewrite/packing.h"
#include "rules/rewrite/rederivation.h"
#include "rules/rewrite/site_gradients.h"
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

std::string context_of(const Site& site) {
  return fmt::format("rule '{}' at {}", site.rule->name, describe(*site.outputs[0]->producer()));
}

std::vector<TensorType> types_at_the_border(const Site& site) {
  std::vector<TensorType> types;
  for (const Value* output : site.outputs) types.push_back(output->type());
  for (const auto& [slot, input] : site.inputs()) types.push_back(input->type());
  return types;
}

}  // namespace

void Rewriter::trace_gradients() {
  if (graph_.has_backward && !flow_) flow_.emplace(graph_);
}

bool Rewriter::may_differentiate(const Node& node) const {
  if (!graph_.has_backward) return is_differentiated_outside_;
  return node.phase == Phase::Forward && std::ranges::any_of(node.results(), [&](const Value* x) {
           return x != nullptr && !(flow_ && flow_->is_constant(*x));
         });
}

std::string Rewriter::object_to(Site& site, bool asks_shape_functions) {
  const Rule& rule = *site.rule;
  site.matched_types = types_at_the_border(site);
  std::optional<Rehearsal> rehearsal;
  const auto rehearse = [&]() -> Rehearsal& {
    return rehearsal ? *rehearsal : rehearsal.emplace(graph_, site);
  };
  if (rule.replacements.empty()) {
    if (rule.target == Rule::Target::Saved || rule.packed.empty() || is_saved(*site.outputs[0]))
      return asks_shape_functions ? rehearse().refusal : "";
    return fmt::format("backward does not use {}", site.outputs[0]->name());
  }
  for (const Node* node : site.nodes) {
    if (node->op().traits.effectful && !node->op().traits.collective)
      return fmt::format("{} has an effect", describe(*node));
  }
  if (std::string reason = object_to_cycle(site); !reason.empty()) return reason;
  if (asks_shape_functions && !rehearse().refusal.empty()) return rehearse().refusal;
  if (flow_ && site.outputs[0]->phase() == Phase::Forward) {
    if (std::string reason = object_to_new_gradient(site, *flow_, rehearse); !reason.empty())
      return reason;
  }
  const bool needs_backward =
      site.outputs[0]->phase() == Phase::Forward &&
      (flow_ ? may_pass_gradient(site, *flow_) : is_differentiated_outside_);
  return needs_backward ? plan_backward(site, flow(), rehearse) : "";
}

std::string Rewriter::object_to_cycle(const Site& site) {
  if (site.outputs.size() == 1 || site.rule->replacements.empty()) return "";
  std::vector<Node*> users;
  for (const Value* output : site.outputs)
    std::ranges::copy(output->users(), std::back_inserter(users));
  const std::vector<Node*> dependents = dependents_up_to(graph_, users, *last_needed(graph_, site));
  for (const auto& [slot, input] : site.inputs()) {
    if (has(dependents, input->producer()) || has(site.outputs, input)) {
      return fmt::format(
          "'{}' depends on one of the outputs, so the replacement would make a cycle",
          site.rule->variables[slot].name);
    }
  }
  return "";
}

const Rewrite& Rewriter::apply(Site given) {
  Rewrite& rewrite = rewrites_.emplace_back(std::move(given));
  Site& site = rewrite.site;
  const Rule& rule = *site.rule;
  const auto context = [&] { return context_of(site); };
  retyper_.hold_backward();
  in_context(context, [&] {
    build(rewrite);
    if (rewrite.replacements.empty()) return;
    if (flow_ && site.outputs[0]->phase() == Phase::Forward) route_gradients(rewrite);
    replace(rewrite);
  });
  for (Node* node : rewrite.replacements.empty() ? site.nodes : rewrite.added)
    node->origin.is_recomputed = node->origin.is_recomputed || rule.recomputes;
  if (!rule.packed.empty() || !rule.unpacking.empty()) {
    std::ranges::copy(unpack_in_backward(graph_, site, retyper_),
                      std::back_inserter(rewrite.added));
  }
  in_context(context, [&] {
    for (const auto& [condition, what] : site.guards)
      graph_.require(condition, fmt::format("rule '{}' needs {}", rule.name, what));
    retire(rewrite);
  });
  retyper_.propagate();
  return rewrite;
}

void Rewriter::build(Rewrite& rewrite) {
  Site& site = rewrite.site;
  const Node& root = *site.outputs[0]->producer();
  Builder builder(graph_, graph_.next(*last_needed(graph_, site)), root.phase, root.origin);
  builder.set_device(site.outputs[0]->type().device);
  Evaluator evaluator(site.bindings, &builder);
  evaluator.run(site.rule->steps);
  rewrite.replacements = build_replacements(evaluator, site);
  convert_as_matched(builder, site, rewrite.replacements);
  std::ranges::copy(evaluator.needs(), std::back_inserter(site.guards));

  const auto inputs_from = std::ssize(site.outputs);
  if (site.backward == BackwardPlan::Derived && keeps_old_types_ &&
      !std::ranges::equal(types_at_the_border(site) | std::views::drop(inputs_from),
                          site.matched_types | std::views::drop(inputs_from), same_example_shape))
    site.backward = BackwardPlan::Kept;
  const bool is_block = site.backward == BackwardPlan::Own || site.backward == BackwardPlan::Kept;
  for (size_t i = 0; is_block && i < rewrite.replacements.size(); ++i) {
    Value*& replacement = rewrite.replacements[i];
    keeps_old_types_ =
        keeps_old_types_ || !same_example_shape(replacement->type(), site.matched_types[i]);
    // Its gradient takes its own way back, so it must not be mixed with that of other uses.
    if (flow_ && (!has(builder.added(), replacement->producer()) ||
                  std::ranges::count(rewrite.replacements, replacement) > 1))
      replacement = builder.call("aten.alias", {replacement});
  }
  rewrite.added = builder.added();
}

void Rewriter::route_gradients(Rewrite& rewrite) {
  Site& site = rewrite.site;
  GradientFlow& flow = *flow_;
  flow.adopt(rewrite.added);
  if (site.backward == BackwardPlan::Own) {
    std::ranges::copy(add_own_backward(site, rewrite.replacements, flow, keeps_old_types_),
                      std::back_inserter(garbage_));
    flow.make_block(rewrite.added);
  }
  for (size_t i = 0; i < site.outputs.size(); ++i) {
    const Value& from = *site.outputs[i];
    const Value& to = *rewrite.replacements[i];
    if (site.backward == BackwardPlan::Derived && &from != &to) flow.move_parts(from, to, {});
    if (site.backward == BackwardPlan::Kept) flow.hand_over(from, to);
  }
  if (site.backward != BackwardPlan::Kept) return;
  std::vector<Node*> block = site.nodes;
  std::ranges::copy(rewrite.added, std::back_inserter(block));
  flow.make_block(block);
}

void Rewriter::replace(const Rewrite& rewrite) {
  const Site& site = rewrite.site;
  std::vector<Node*> moved;
  std::vector<Node*> producers;
  for (size_t i = 0; i < site.outputs.size(); ++i) {
    Value* from = site.outputs[i];
    Value* to = rewrite.replacements[i];
    if (from == to) continue;
    std::ranges::copy(move_uses(rewrite, from, to), std::back_inserter(moved));
    producers.push_back(to->producer());
    retyper_.changed(*to, from->type(),
                     std::make_shared<const Cause>(site.rule->name, from->name(), to));
  }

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
std::vector<Node*> Rewriter::move_uses(const Rewrite& rewrite, Value* from, Value* to) {
  const Site& site = rewrite.site;
  const bool unpacks = !site.rule->unpacking.empty() || !site.rule->packed.empty();
  // When an op is only put after a value, the derivative of its producer still needs the value.
  const bool appends =
      is_read_by(*from, rewrite.added) &&
      (site.backward == BackwardPlan::Derived || same_example_shape(from->type(), to->type()));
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
void Rewriter::retire(Rewrite& rewrite) {
  const Site& site = rewrite.site;
  std::vector<Node*> garbage = site.nodes;
  garbage.insert(garbage.end(), rewrite.added.begin(), rewrite.added.end());
  erase_unused(graph_, std::move(garbage));
  if (rewrite.replacements.empty()) return;
  erase_replaced_collectives(graph_, site.nodes);
  std::vector<Node*> left;
  for (Node* node : site.nodes) {
    if (node->is_erased()) continue;
    left.push_back(node);
    for (const Value* result : node->results()) {
      if (result != nullptr) std::ranges::copy(forward_views_of(*result), std::back_inserter(left));
    }
  }
  rewrite.sunk = sink_to_backward(graph_, left);
}

// Returns the new nodes.
std::vector<Node*> Rewriter::update_backward() {
  GradientFlow& flow = *flow_;
  std::vector<Node*> added;
  for (const Rewrite& rewrite : rewrites_) {
    if (rewrite.site.backward == BackwardPlan::Derived)
      std::ranges::copy(rewrite.added, std::back_inserter(added));
  }
  const std::vector<Node*> outdated = keeps_old_types_ || !graph_.opset.empty()
                                          ? std::vector<Node*>()
                                          : find_outdated(retyper_.retyped_in_forward(), flow);
  if (!added.empty() || !outdated.empty()) retyper_.check();
  const Site& first = rewrites_.front().site;
  const auto context = [&] { return fmt::format("rule '{}'", first.rule->name); };
  GradientFlow::Changes changes = in_context(context, [&] {
    derive_again(graph_, flow, added, outdated);
    flow.prune([](const Value&) { return false; });
    return flow.settle();
  });
  for (const auto& [gradient, before] : changes.fed) {
    retyper_.changed(*gradient, before,
                     std::make_shared<const Cause>(first.rule->name, gradient->name(), gradient));
  }
  std::ranges::copy(changes.garbage, std::back_inserter(garbage_));
  return std::move(changes.added);
}

Rewriter::Commit Rewriter::commit() {
  Commit commit;
  if (flow_) commit.derived = update_backward();
  for (const Rewrite& rewrite : rewrites_) {
    if (!rewrite.replacements.empty())
      std::ranges::copy(rewrite.site.nodes, std::back_inserter(garbage_));
  }
  std::erase(garbage_, nullptr);
  erase_unused(graph_, garbage_);
  erase_replaced_collectives(graph_, std::exchange(garbage_, {}));
  std::erase_if(commit.derived, std::mem_fn(&Node::is_erased));
  for (Rewrite& rewrite : rewrites_) {
    std::erase_if(rewrite.added, std::mem_fn(&Node::is_erased));
    std::erase_if(rewrite.sunk, std::mem_fn(&Node::is_erased));
    if (rewrite.replacements.empty()) continue;
    in_context([&] { return context_of(rewrite.site); },
               [&] { check_random_numbers(graph_, rewrite); });
  }
  retyper_.release_backward();
  retyper_.check();
  check_kept_backwards(graph_, rewrites_);
  keeps_old_types_ = false;
  commit.rewrites = std::exchange(rewrites_, {});
  return commit;
}

}  // namespace graphopt::rules
