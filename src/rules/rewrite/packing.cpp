#include "rules/rewrite/packing.h"

#include <algorithm>

#include "rules/language/evaluator.h"
#include "rules/match/readings.h"
#include "rules/rewrite/editing.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr std::string_view kPin = "graphopt.pin.default";

TensorType own_storage(const TensorType& type) {
  return is_dense(type) ? TensorType{type.dtype, type.sizes, type.strides}
                        : contiguous_type(type.dtype, type.sizes);
}

Value* pin(Graph& graph, Value* value) {
  if (graph.ops().find(kPin) == nullptr) {
    graph.ops().add(
        {.schema = Schema::parse("graphopt::pin(Tensor self) -> Tensor"),
         .infer = [](const Call& call) { return Types{own_storage(call.type("self"))}; }});
  }
  Node& producer = *value->producer();
  return Builder(graph, graph.next(producer), Phase::Forward, producer.origin).call(kPin, {value});
}

// The value's base, if the value has all of its elements, since backward may read either.
Value* storage_of(Value& value) {
  Value* base = value.base();
  const bool is_whole = is_dense(value.type()) && is_dense(base->type()) &&
                        base->type().numel() == value.type().numel();
  return is_whole ? base : &value;
}

// `value` has the elements of a tensor of type `from`. This lays them out as that one's storage.
Value* view_as_storage(Builder& builder, Value* value, const TensorType& from,
                       const TensorType& storage) {
  const DimOrder order = memory_order(storage.sizes, storage.strides);
  Shape sizes;
  DimOrder inverse(order.size());
  for (const int dim : order) {
    inverse[dim] = static_cast<int>(sizes.size());
    sizes.push_back(storage.sizes[dim]);
  }
  Value* in_memory_order =
      builder.call("aten.permute", {value, memory_order(from.sizes, from.strides)});
  return builder.call("aten.permute", {builder.reshape(in_memory_order, sizes), inverse});
}

std::vector<Node*> backward_users(const Value& value) {
  std::vector<Node*> users = users_of(value);
  std::erase_if(users, [](const Node* user) { return user->phase != Phase::Backward; });
  return users;
}

// The first node that does more than view what `reader` gives it.
const Node& first_consumer(const Node& reader) {
  const Node* node = &reader;
  while (node->is_view() && !node->result()->users().empty())
    node = node->result()->users().front();
  return *node;
}

}  // namespace

bool is_saved(Value& value) {
  const Value& storage = *storage_of(value);
  const auto is_read = [](const Value* view) {
    return std::ranges::count(view->users(), Phase::Backward, &Node::phase) > 0;
  };
  return is_read(&storage) || std::ranges::any_of(forward_views_of(storage), [&](const Node* view) {
           return std::ranges::any_of(view->results(), is_read);
         });
}

std::vector<Node*> unpack_in_backward(Graph& graph, Site& site, Retyper& retyper) {
  const Rule& rule = *site.rule;
  Value* original = site.outputs[0];
  Value* storage = storage_of(*original);
  repeat_views_in_backward(graph, *storage);
  const std::vector<Node*> readers = backward_users(*storage);
  if (readers.empty()) return {};

  for (const int slot : rule.packed) {
    site.bindings[slot] = site.bindings[slot]->map_values(
        [&](Value* packed) { return packed->producer() == nullptr ? packed : pin(graph, packed); });
  }
  Node& first_reader = *earliest(graph, readers);
  Builder builder(first_reader);
  Evaluator evaluator(site.bindings, &builder);
  in_context([&] { return fmt::format("rule '{}' for {}", rule.name, describe(first_reader)); },
             [&] { evaluator.run(rule.unpacking); });
  std::ranges::copy(evaluator.needs(), std::back_inserter(site.guards));
  const Arg& result =
      *site.bindings[rule.unpacking.empty() ? rule.packed[0] : rule.unpacking.back().slots[0]];
  if (!result.is<Value*>())
    fail("rule '{}' gives backward {} in place of one tensor", rule.name, result);

  Value* restored = result.as<Value*>();
  const auto cause = std::make_shared<const Cause>(rule.name, original->name(), restored);
  const Condition fits = same(restored->type().sizes, original->type().sizes);
  if (!fits.example() || restored->type().dtype != original->type().dtype) {
    fail("{}\n  help: {}",
         Retyper::describe_conflict(*cause, *restored, first_consumer(first_reader),
                                    original->type()),
         rule.unpacking.empty()
             ? "give the rule an 'unpack' step, which restores the shape for backward"
             : "'unpack' must give back the sizes and the dtype that were packed");
  }
  site.guards.push_back({fits, "'unpack' to give back the sizes that were packed"});
  if (storage != original)
    restored = view_as_storage(builder, restored, original->type(), storage->type());
  if (restored->type() != storage->type() && is_dense(storage->type()))
    restored = builder.copy_as(restored, storage->type());
  for (Node* reader : readers) redirect(*reader, storage, restored);
  retyper.changed(*restored, storage->type(), cause);
  return builder.added();
}

bool is_pin(const Node& node) { return node.op().name() == kPin; }

void remove_pins(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!is_pin(*node)) continue;
    Value* value = source_of(*node);
    const TensorType& type = node->result()->type();
    graph.replace_uses(node->result(), value == value->base() && value->type() == type
                                           ? value
                                           : Builder(*node).copy_as(value, type));
    graph.erase(*node);
  }
}

}  // namespace graphopt::rules
