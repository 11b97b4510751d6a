#include "rules/rewrite/gradient_flow.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "autodiff/derivative.h"
#include "rules/match/readings.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

bool is_set(const std::vector<bool>& flags, const Value& value) {
  return std::cmp_less(value.id(), flags.size()) && flags[value.id()];
}

void append(std::vector<Node*>& nodes, const std::vector<Node*>& more) {
  nodes.insert(nodes.end(), more.begin(), more.end());
}

}  // namespace

bool GradientFlow::is_known(const Value& value) const {
  if (is_constant(value) || !autodiff::is_differentiable(value.type().dtype)) return true;
  return is_set(is_known_, value) && (is_edited_.contains(&value) || is_plain_sum(value));
}

bool GradientFlow::is_plain_sum(const Value& value) const {
  const std::vector<Part>& all = parts(value);
  if (all.empty()) return true;
  if (total(value) == nullptr) return false;
  const Value* rest = source_of(*total(value));
  for (const Part& part : std::views::reverse(std::span(all).subspan(1))) {
    const Node* addition = rest->producer();
    if (addition == nullptr || addition->op().name() != "aten.add.Tensor" ||
        addition->args()[1] != Arg(part.tap->result()) || !addition->args()[2].is_number(1))
      return false;
    rest = source_of(*addition);
  }
  return rest == all[0].tap->result();
}

bool GradientFlow::is_constant(const Value& value) const { return is_set(is_constant_, value); }

const std::vector<GradientFlow::Part>& GradientFlow::parts(const Value& value) const {
  static const std::vector<Part> none;
  const auto found = parts_.find(&value);
  return found == parts_.end() ? none : found->second;
}

Node* GradientFlow::total(const Value& value) const {
  const auto found = totals_.find(&value);
  return found == totals_.end() || found->second->is_erased() ? nullptr : found->second;
}

std::vector<Node*> GradientFlow::derivative(const Node& node) const {
  const auto found = derivatives_.find(node.origin.sequence);
  std::vector<Node*> nodes = found != derivatives_.end() ? found->second : std::vector<Node*>();
  std::erase_if(nodes, std::mem_fn(&Node::is_erased));
  return nodes;
}

std::optional<GradientFlow::Region> GradientFlow::region(const std::vector<Node*>& nodes) const {
  const Region given(nodes.begin(), nodes.end());
  Region region = given;
  std::unordered_set<const Region*> seen;
  for (const Node* node : nodes) {
    const auto found = blocks_.find(node);
    if (found == blocks_.end() || !seen.insert(found->second.get()).second) continue;
    for (const Node* member : *found->second) {
      if (!member->is_erased() && member->phase == Phase::Forward && !given.contains(member))
        return std::nullopt;
      region.insert(member);
    }
  }
  return region;
}

void GradientFlow::adopt(const std::vector<Node*>& nodes) {
  is_known_.resize(graph_.value_count());
  is_constant_.resize(graph_.value_count());
  for (const Node* node : nodes) {
    const bool reads_constants = std::ranges::all_of(
        node->operands(), [&](const Value* operand) { return is_constant(*operand); });
    for (const Value* result : node->results()) {
      if (result == nullptr) continue;
      is_known_[result->id()] = true;
      is_constant_[result->id()] =
          reads_constants || !autodiff::is_differentiable(result->type().dtype);
    }
  }
}

void GradientFlow::make_block(const std::vector<Node*>& nodes) {
  const auto block = std::make_shared<Region>();
  for (const Node* node : nodes) {
    const auto earlier = blocks_.find(node);
    if (earlier != blocks_.end() && !block->contains(node))
      block->insert(earlier->second->begin(), earlier->second->end());
    block->insert(node);
  }
  for (const Node* node : *block) blocks_[node] = block;
}

void GradientFlow::set_derivative(const Node& node, const std::vector<Node*>& derivative) {
  append(derivatives_[node.origin.sequence], derivative);
  append(changes_.added, derivative);
  append(changes_.garbage, derivative);
}

void GradientFlow::hand_over(const Value& from, const Value& to) {
  is_known_[to.id()] = is_set(is_known_, from);
  is_constant_[to.id()] = is_constant(from);
  if (is_edited_.contains(&from)) mark_edited(to);
  if (Node* tap = total(from)) totals_[&to] = tap;
  totals_.erase(&from);
  parts_[&to] = std::exchange(parts_[&from], {});
  for (const Part& part : parts(to)) receivers_[part.use].push_back(&to);
}

void GradientFlow::mark_edited(const Value& value) {
  if (is_edited_.insert(&value).second) edited_.push_back(&value);
}

void GradientFlow::move_parts(const Value& from, const Value& to, const Region& staying) {
  for (const Part& part : std::exchange(parts_[&from], {})) {
    const Value& owner = staying.contains(part.use) ? from : to;
    parts_[&owner].push_back(part);
    receivers_[part.use].push_back(&owner);
  }
  mark_edited(from);
  mark_edited(to);
}

Builder GradientFlow::builder_after(const std::vector<Value*>& values, Origin origin) const {
  std::vector<Node*> producers;
  std::string device = "cpu";
  for (const Value* value : values) {
    if (value == nullptr) continue;
    producers.push_back(value->producer());
    if (device == "cpu") device = value->type().device;
  }
  Builder builder(graph_, graph_.next(*latest(graph_, producers)), Phase::Backward,
                  std::move(origin));
  builder.set_device(device);
  return builder;
}

// A gradient may be a forward value, so the tap goes after the last node, and moves when it is
// read.
Node* GradientFlow::add_tap(Value* value, int64_t sequence) {
  const Node* producer = value->producer();
  const bool is_backward = producer != nullptr && producer->phase == Phase::Backward;
  Node* tap = Builder(graph_, is_backward ? graph_.next(*producer) : nullptr, Phase::Backward,
                      {.sequence = sequence})
                  .add("aten.alias", {value});
  tap->result()->set_name(value->name());
  changes_.added.push_back(tap);
  changes_.garbage.push_back(tap);
  return tap;
}

void GradientFlow::add_part(const Value& value, const Node& use, Value* gradient) {
  parts_[&value].push_back({&use, add_tap(gradient, use.origin.sequence)});
  receivers_[&use].push_back(&value);
  mark_edited(value);
}

Value* GradientFlow::sum(const Value& value, const TensorType& type) {
  Value* sum = nullptr;
  for (Part& part : parts_[&value]) {
    Value* term = part.tap->result();
    if (!std::ranges::equal(term->type().sizes, type.sizes, {}, &Sym::example, &Sym::example)) {
      fail(
          "the gradient of {} must be {}, but the backward of {} cannot be derived again, and "
          "gives "
          "{}\n  help: restore the sizes before that node, or give its op a 'backward'",
          value.name(), type, part.use != nullptr ? describe(*part.use) : "an output",
          term->type());
    }
    Builder builder = builder_after({sum, term}, {});
    if (term->type().dtype != type.dtype) {
      part.tap = add_tap(autodiff::cast_like(builder, term, type), part.tap->origin.sequence);
      term = part.tap->result();
    }
    sum = sum == nullptr ? term : builder.call("aten.add.Tensor", {sum, term});
    append(changes_.added, builder.added());
  }
  return sum;
}

Value* GradientFlow::gather(const Value& value, const TensorType& type) {
  if (Node* old = total(value)) changes_.garbage.push_back(old);
  totals_.erase(&value);
  is_edited_.erase(&value);
  Value* gradient = sum(value, type);
  if (gradient == nullptr) return nullptr;
  return (totals_[&value] = add_tap(gradient, -1))->result();
}

std::vector<const Node*> GradientFlow::unit_of(const Node& node) const {
  const auto block = blocks_.find(&node);
  if (block == blocks_.end()) return {&node};
  std::vector<const Node*> members(block->second->begin(), block->second->end());
  // The order decides that of the new nodes, and so must not depend on addresses.
  std::ranges::sort(members, {}, [](const Node* member) {
    const auto first = std::ranges::find_if(member->results(), std::identity());
    return first != member->results().end() ? (*first)->id() : -1;
  });
  return members;
}

bool GradientFlow::can_drop_derivative(const Node& node) const {
  const auto is_traced = [&](const Value* value) { return value == nullptr || is_known(*value); };
  const auto receivers = receivers_.find(&node);
  return std::ranges::all_of(node.results(), is_traced) &&
         (receivers == receivers_.end() || std::ranges::all_of(receivers->second, is_traced));
}

void GradientFlow::drop_derivative(const Node& node) {
  for (const Value* result : node.results()) {
    if (result == nullptr || total(*result) == nullptr) continue;
    changes_.garbage.push_back(total(*result));
    totals_.erase(result);
    mark_edited(*result);  // Its parts stay known without their sum.
  }
  append(changes_.garbage, derivative(node));
  for (const Value* receiver : std::exchange(receivers_[&node], {})) {
    const auto is_dropped = [&](const Part& part) {
      if (part.use == &node) changes_.garbage.push_back(part.tap);
      return part.use == &node;
    };
    if (std::erase_if(parts_[receiver], is_dropped) == 0) continue;
    is_edited_.insert(receiver);
    edited_.push_back(receiver);  // again, if need be, so that `prune` looks at it anew
  }
}

void GradientFlow::prune(const std::function<bool(const Value&)>& is_awaited) {
  size_t next = 0;
  while (next < edited_.size()) {
    const Value& value = *edited_[next++];
    if (value.producer() == nullptr || total(value) == nullptr) continue;
    const std::vector<const Node*> unit = unit_of(*value.producer());
    const auto gets_gradient = [&](const Value* result) {
      return result != nullptr &&
             (is_awaited(*result) || std::ranges::any_of(parts(*result), [&](const Part& part) {
                return std::ranges::count(unit, part.use) == 0;
              }));
    };
    const bool is_idle = std::ranges::all_of(unit, [&](const Node* member) {
      return std::ranges::none_of(member->results(), gets_gradient) && can_drop_derivative(*member);
    });
    if (!is_idle) continue;
    for (const Node* member : unit) drop_derivative(*member);
  }
}

GradientFlow::Changes GradientFlow::settle() {
  for (const Value* value : std::exchange(edited_, {})) {
    Node* tap = total(*value);
    if (is_edited_.erase(value) == 0 || tap == nullptr) continue;
    Value* old = source_of(*tap);
    Value* gradient = sum(*value, old->type());
    if (gradient == nullptr) {
      Builder builder(*tap);
      gradient = autodiff::zeros_of(builder, old->type());
    }
    if (parts(*value).size() > 1) gradient->set_name(old->name());
    redirect(*tap, old, gradient);
    changes_.garbage.push_back(old->producer());
    changes_.fed.emplace_back(gradient, old->type());
    const Node& last = *gradient->producer();
    Node* after = graph_.next(last);
    for (Node* node : dependents_up_to(graph_, {tap}, last)) {
      if (node == &last) fail("the gradient of {} would depend on itself", value->name());
      graph_.move(*node, after);
    }
  }
  return std::exchange(changes_, {});
}

}  // namespace graphopt::rules
