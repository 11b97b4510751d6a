#include "rules/rewrite/retyping.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "graphopt/builder.h"
#include "rules/rewrite/editing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

bool same_shape(const TensorType& a, const TensorType& b) {
  const auto are_equal = [](const Sym& x, const Sym& y) { return x.example() == y.example(); };
  return a.dtype == b.dtype && std::ranges::equal(a.sizes, b.sizes, are_equal);
}

bool allows_view(const Node& view) {
  const TensorType& source = view.call().type("self");
  Shape sizes = view.call().syms("size");
  if (const auto free = std::ranges::find(sizes, -1); free != sizes.end()) {
    *free = 1;
    *free = floordiv(source.numel(), product(sizes));
  }
  return product(sizes).example() != source.numel().example() || view_strides(source, sizes);
}

void copy_operand(Node& node, Value* operand, const TensorType& type) {
  redirect(node, operand, Builder(node).copy_as(operand, type));
}

}  // namespace

Retyper::Retyper(Graph& graph) : graph_(graph) {
  for (const Exit& exit : graph.exits())
    first_exits_.push_back({exit.value->type(), exit.value->base()});
}

void Retyper::changed(Value& value, const TensorType& before,
                      const std::shared_ptr<const Cause>& cause) {
  if (value.type() == before) return;
  for (Node* user : users_of(value)) {
    std::vector<Change>& changes = pending_[user].changes;
    if (std::ranges::count(changes, &value, &Change::operand) == 0)
      changes.push_back({&value, before, cause});
    queue_.push_back(user);
  }
  for (const int exit : value.exits()) changed_exits_[exit] = cause;
}

void Retyper::propagate() {
  const auto is_later = [&](const Node* a, const Node* b) { return graph_.precedes(*b, *a); };
  std::vector<Node*> heap;
  for (const Node* previous = nullptr; !queue_.empty() || !heap.empty();) {
    for (Node* node : std::exchange(queue_, {})) {
      if (node->is_erased()) continue;
      heap.push_back(node);
      std::ranges::push_heap(heap, is_later);
    }
    if (heap.empty()) break;
    std::ranges::pop_heap(heap, is_later);
    Node* node = heap.back();
    heap.pop_back();
    if (std::exchange(previous, node) == node) continue;
    if (is_holding_) (node->phase == Phase::Backward ? held_ : retyped_).push_back(node);
    if (is_holding_ && node->phase == Phase::Backward) continue;
    Pending& pending = pending_[node];
    if (pending.changes.empty()) {
      pending_.erase(node);
      continue;
    }
    const size_t guard_count = graph_.guards().size();
    std::erase_if(guards_, [&](const auto& entry) { return entry.first == node; });
    try {
      retype(*node, pending.changes);
      pending_.erase(node);
    } catch (const Error& error) {
      pending.refusal = error.what();
    }
    for (const Guard& guard : std::span(graph_.guards()).subspan(guard_count))
      guards_.emplace_back(node, guard);
    graph_.truncate_guards(guard_count);
  }
}

void Retyper::release_backward() {
  is_holding_ = false;
  retyped_.clear();
  std::ranges::copy(std::exchange(held_, {}), std::back_inserter(queue_));
}

void Retyper::retype(Node& node, std::vector<Change>& changes) {
  const std::shared_ptr<const Cause> cause = changes.back().cause;
  const std::vector<Value*> operands = node.operands();
  const auto reshaped = std::ranges::count_if(changes, [&](const Change& change) {
    return std::ranges::count(operands, change.operand) > 0 &&
           !same_shape(change.operand->type(), change.before);
  });
  const Traits& traits = node.op().traits;
  // Results are stored as they were recorded, whatever the operands' strides.
  if (node.has_recorded_types && !node.is_view() && reshaped == 0) return;
  // ATen's backward kernels take their sizes from one operand, and trust the others to agree.
  const auto resized = std::ranges::count_if(changes, [&](const Change& change) {
    return change.operand->type().sizes != change.before.sizes;
  });
  if (traits.derivative && reshaped > 0 && resized == 1 && operands.size() > 1) {
    fail("its other operands have the sizes that they had");
  }
  const auto of_first = std::ranges::find(changes, operands[0], &Change::operand);
  if (traits.addresses_storage && of_first != changes.end()) {
    const TensorType& before = of_first->before;
    if (reshaped > 0 || !is_dense(before) || before.offset != 0)
      fail("it depends on how its operand is stored");
    copy_operand(node, operands[0], before);
  } else if (traits.reshape && node.call().has("size") && !allows_view(node)) {
    copy_operand(node, operands[0],
                 contiguous_type(operands[0]->type().dtype, operands[0]->type().sizes));
  }

  const Types types = infer(node.call());
  if (types.size() != node.results().size()) fail("it would have {} results", types.size());
  for (Value* result : node.results()) {
    if (result == nullptr || !types[result->index()]) continue;
    const TensorType before = result->type();
    result->set_type(*types[result->index()]);
    changed(*result, before, cause);
  }
  node.has_recorded_types = types != node.result_types();
}

std::string Retyper::describe_conflict(const Cause& cause, const Value& operand, const Node& node,
                                       const TensorType& needed) {
  const bool is_direct = &operand == cause.value;
  return fmt::format(
      "rule '{}' changed {} to {}{},\n  but {} needs {}", cause.rule, cause.name,
      cause.value->type(),
      is_direct ? "" : fmt::format(", which makes {} {}", operand.name(), operand.type()),
      describe(node), needed);
}

void Retyper::check() {
  propagate();
  std::erase_if(pending_, [](const auto& entry) { return entry.first->is_erased(); });
  std::vector<Node*> refusing;
  std::ranges::copy_if(
      std::views::keys(pending_), std::back_inserter(refusing),
      [&](const Node* node) { return !is_holding_ || node->phase == Phase::Forward; });
  if (Node* node = earliest(graph_, refusing)) {
    const auto& [changes, refusal] = pending_.at(node);
    const auto found = std::ranges::find_if(
        changes, [](const Change& c) { return !same_shape(c.operand->type(), c.before); });
    const Change& change = found != changes.end() ? *found : changes.front();
    fail("{}\n  note: {}\n  help: {}",
         describe_conflict(*change.cause, *change.operand, *node, change.before), refusal,
         node->phase == Phase::Backward
             ? "give the rule an 'unpack' step, which restores the shape for backward"
             : "restore the type in this rule, or put it in a group with a rule that rewrites that "
               "node");
  }
  for (const auto& [node, guard] : std::exchange(guards_, {})) {
    if (!node->is_erased()) graph_.require(guard.condition, guard.reason);
  }
  for (const auto& [index, cause] : std::exchange(changed_exits_, {})) {
    const Exit& exit = graph_.exits()[index];
    const TensorType& first = first_exits_[index].type;
    if (same_shape(exit.value->type(), first)) continue;
    std::string what = exit.kind == Exit::Kind::Gradient ? "the gradient of" : "the new value of";
    if (exit.kind == Exit::Kind::Output) {
      const auto output =
          std::count_if(graph_.exits().begin(), graph_.exits().begin() + index,
                        [](const Exit& other) { return other.kind == Exit::Kind::Output; });
      if (std::ranges::count(graph_.tangents(), output, &Tangent::output) == 0) continue;
      what = fmt::format("output {}, whose gradient backward takes,", output);
    } else {
      what += fmt::format(" '{}'", graph_.inputs()[exit.input].label);
    }
    fail(
        "rule '{}' changed {} to {},\n  but {} must stay {}, and would be {}\n  help: restore the "
        "type in this rule",
        cause->rule, cause->name, cause->value->type(), what, first, exit.value->type());
  }
}

void Retyper::restore_outputs() {
  std::unordered_map<const Value*, const Value*> first_bases;
  for (int index = 0; index < std::ssize(first_exits_); ++index) {
    const Exit exit = graph_.exits()[index];
    if (exit.kind != Exit::Kind::Output) continue;
    const auto& [first_type, first_base] = first_exits_[index];
    const Value* base = exit.value->base();
    if (exit.input >= 0 && base != first_base) {
      fail(
          "an output is a view of '{}', and would no longer be\n  help: keep the rules away from "
          "it with 'where' or 'in'",
          graph_.inputs()[exit.input].label);
    }
    const TensorType& type = exit.value->type();
    const bool is_newly_shared = (base != first_base && base->producer() == nullptr) ||
                                 first_bases.emplace(base, first_base).first->second != first_base;
    const bool can_restore = same_shape(type, first_type) && is_dense(first_type);
    if (!is_newly_shared &&
        (!can_restore || same_strides(type.sizes, type.strides, first_type.strides)))
      continue;
    const TensorType wanted = can_restore ? first_type : contiguous_type(type.dtype, type.sizes);
    graph_.set_exit_value(index, Builder(graph_, Phase::Forward).copy_as(exit.value, wanted));
  }
}

}  // namespace graphopt::rules
