// The writes to a graph's inputs, and their order among the steps that can fail. A call that fails
// has made the writes that eager makes before the failing op, and none of those after it.
#include <algorithm>

#include "loops/access.h"
#include "loops/lowering.h"

namespace graphopt {
namespace {

// Of several writes to one input with nothing that can fail between them, only the last shows.
std::vector<Exit> last_of_each_input(std::span<const Exit> mutations) {
  std::map<int, Exit> last;
  for (const Exit& mutation : mutations) last[mutation.input] = mutation;
  std::vector<Exit> kept;
  for (const Exit& mutation : mutations) {
    if (last.contains(mutation.input) && last[mutation.input].value == mutation.value)
      kept.push_back(last.extract(mutation.input).mapped());
  }
  return kept;
}

}  // namespace

void Lowering::start_writes() {
  pending_writes_ = graph_.exits(Exit::Kind::Mutation);
  std::erase_if(pending_writes_, [&](const Exit& mutation) {
    return mutation.phase != phase_ || mutation.value->type().numel() == 0;
  });
}

bool Lowering::is_lowered(const Value* value) {
  return value->producer() == nullptr || state(value).is_lowered;
}

// The inputs' buffers come first, in their order.
Strided Lowering::input_memory(int input) const {
  return {input, at_start(graph_.inputs()[input].value->type())};
}

void Lowering::before_node(const Node& node) {
  if (!fallible_nodes_.contains(&node)) return;
  // Another input over the same storage must go on showing the old value until the phase ends.
  const auto waits = [&](const Exit& mutation) {
    return !is_lowered(mutation.value) ||
           std::ranges::any_of(graph_.inputs(), [&](const Input& input) {
             return input.aliases == mutation.input ||
                    (input.aliases >= 0 && input.value->index() == mutation.input);
           });
  };
  const auto due = std::ranges::stable_partition(pending_writes_, waits);
  const std::vector<Exit> mutations = last_of_each_input(due);
  pending_writes_.erase(due.begin(), due.end());
  if (mutations.empty()) return;

  node_ = nullptr;
  // Later nodes may still read an old value. Fusion drops the copy of one that none does.
  std::map<int, int> old_values;
  for (const Exit& mutation : mutations) {
    const Strided input = input_memory(mutation.input);
    const Strided aside = new_spanning_temporary(input.type, mutation.value->name());
    if (is_native(input.type.dtype)) {
      store(aside, [&](const Index& index) { return load(input, index); });
    } else {
      call({.routine = "copy", .reads = {input}, .writes = {aside}});
    }
    old_values[mutation.input] = aside.buffer;
  }
  write(mutations);
  for (State& each : states_) {
    if (each.memory && old_values.contains(each.memory->buffer))
      each.memory->buffer = old_values[each.memory->buffer];
  }
  for (const Exit& mutation : mutations) {
    const Value* value = mutation.value;
    if (consumers_.of(*consumers_.base(mutation.value), Phase::Backward).count == 0 &&
        !state(value).memory && !state(value).destination) {
      state(value).memory = input_memory(mutation.input);
      state(value).is_being_updated = true;
    }
  }
}

void Lowering::after_node(const Node& node, size_t first_step) {
  for (const Value* result : node.results()) {
    if (result != nullptr) state(result).is_lowered = true;
  }
  if (pending_writes_.empty() || node.is_view()) return;
  // A check runs now, and not inside a consumer that may come after a write.
  for (const Value* result : node.results()) {
    if (result != nullptr && result->is_used() && !state(result).memory &&
        can_fail(element(result)))
      realize(result);
  }
  if (std::ranges::any_of(std::span(program_.steps).subspan(first_step),
                          [](const Step& step) { return can_fail(step); }))
    found_fallible_.insert(&node);
}

// Every new value is a function of the old ones, so one that reads anything but its own old
// element is computed before any input is written.
void Lowering::write(const std::vector<Exit>& mutations) {
  std::vector<std::pair<Strided, Body>> writes;
  for (const Exit& mutation : last_of_each_input(mutations)) {
    const Value* value = mutation.value;
    const Strided input = input_memory(mutation.input);
    const Sym own_element = load(input, axes(input.type.sizes))->index;
    bool reads_others = !is_native(input.type.dtype);
    for_each_node(element(value), [&](const ExprNode& node) {
      if (node.kind != ExprNode::Kind::Load || !is_mutated(node.id)) return;
      reads_others = reads_others || node.id != input.buffer || node.index != own_element;
    });
    if (reads_others) {
      const Strided staged = new_temporary(densified(input.type), value->name());
      copy(value, staged);
      writes.emplace_back(input,
                          [this, staged](const Index& index) { return load(staged, index); });
    } else {
      writes.emplace_back(input, [this, value](const Index& index) { return read(value, index); });
    }
  }
  for (const auto& [input, body] : writes) {
    if (is_native(input.type.dtype)) {
      store(input, body);
    } else {
      const Shape& sizes = input.type.sizes;
      call({.routine = "copy",
            .reads = {as_strided_load(body(axes(sizes)), sizes)},
            .writes = {input}});
    }
  }
}

}  // namespace graphopt
