// The writes to a graph's inputs, and their order among the steps that can fail. A call that fails
// has made the writes that eager makes before the failing op, and none of those after it.
#include <algorithm>

#include "loops/access.h"
#include "loops/lowering.h"

namespace graphopt {
namespace {

// Keeps only the last write to each input. Nothing between these writes can fail, so no caller
// could observe an earlier one.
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
  node_ = nullptr;
  write_what_is_ready();
}

// A whole step writes to a parameter and its state at once, which frees the parameter's gradient.
void Lowering::update_parameters_after(const Node& node) {
  if (&node == last_risk_) last_risk_ = nullptr;
  if (last_risk_ != nullptr || node.results().size() != 1 || node.result() == nullptr) return;
  const bool gives_parameter = std::ranges::any_of(node.result()->exits(), [&](int index) {
    const Exit& exit = graph_.exits()[index];
    return exit.kind == Exit::Kind::Mutation &&
           graph_.inputs()[exit.input].role == Input::Role::Parameter;
  });
  if (gives_parameter) write_what_is_ready();
}

// Emits the pending writes whose values have been lowered.
void Lowering::write_what_is_ready() {
  // A write to an input that shares its storage with another waits until the end of the phase,
  // since the graph reads the old values through that other input.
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

  // Later nodes may still read an input's old values, so those are copied aside. Fusion drops the
  // copy if nothing reads it.
  std::map<int, int> old_values;
  for (const Exit& mutation : mutations) {
    const Strided input = input_memory(mutation.input);
    const Strided aside = new_spanning_temporary(input.type, mutation.value->name());
    if (is_native(input.type.dtype)) {
      store(aside, [&](const Index& index) { return load(input, index); });
    } else {
      call({Routines::Copy{.source = input, .destination = aside}});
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
  if ((pending_writes_.empty() && !is_whole_step_) || node.is_view()) return;
  // A result that can fail is realized now. Inlined into a consumer, it could fail after a later
  // write.
  for (const Value* result : node.results()) {
    if (result != nullptr && result->is_used() && !state(result).memory &&
        can_fail(element(result)))
      realize(result);
  }
  // In a whole step's backward, the writes wait for what can fail instead.
  if (pending_writes_.empty() || (is_whole_step_ && phase_ == Phase::Backward)) return;
  if (std::ranges::any_of(std::span(program_.steps).subspan(first_step),
                          [](const Step& step) { return can_fail(step); }))
    found_fallible_.insert(&node);
}

// Each new value is defined in terms of the inputs' old values. One that reads any mutated element
// other than the one that it replaces is therefore staged in a temporary, before any input is
// written.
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
      call({Routines::Copy{.source = as_strided_load(body(axes(sizes)), sizes),
                           .destination = input}});
    }
  }
}

}  // namespace graphopt
