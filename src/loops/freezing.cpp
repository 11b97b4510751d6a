#include "loops/freezing.h"

#include <algorithm>
#include <utility>

namespace graphopt {
namespace {

bool is_repeatable(const Step& step) {
  if (step.node != nullptr && !step.node->is_pure()) return false;
  bool draws = false;
  if (const auto* computation = std::get_if<Computation>(&step.work)) {
    computation->for_each_node(
        [&](const ExprNode& node) { draws = draws || node.kind == ExprNode::Kind::Random; });
  }
  return !draws;
}

bool depends_on_sizes(const Step& step) {
  bool has_symbol = false;
  const auto look_at = [&](const auto&... numbers) {
    (numbers.visit([&](const Atom& atom) { has_symbol |= atom.kind == Atom::Kind::Symbol; }), ...);
  };
  if (const auto* computation = std::get_if<Computation>(&step.work)) {
    std::ranges::for_each(computation->extents, look_at);
    computation->for_each_node(
        [&](const ExprNode& node) { look_at(node.index, node.real, node.guard); });
    return has_symbol;
  }
  const EncodedRoutine routine = std::get<RoutineCall>(step.work).encoded();
  std::ranges::for_each(routine.integers, look_at);
  std::ranges::for_each(routine.reals, look_at);
  for (const std::optional<Strided>& tensor : routine.tensors) {
    if (!tensor) continue;
    look_at(tensor->type.offset);
    std::ranges::for_each(tensor->type.sizes, look_at);
    std::ranges::for_each(tensor->type.strides, look_at);
  }
  return has_symbol;
}

}  // namespace

void freeze_weights(LoopProgram& program, const Graph& graph,
                    const std::set<std::string>& changing) {
  // With a size that comes from the data, one call runs several plans. Each would lay out the
  // frozen memory differently, so nothing is frozen.
  if (std::ranges::any_of(program.steps, [](const Step& step) {
        const auto* call = std::get_if<RoutineCall>(&step.work);
        return call != nullptr && call->is<BindSize>();
      })) {
    return;
  }
  // An input that shares its storage with another could change through that one.
  std::vector<bool> is_aliased(graph.inputs().size());
  for (const Input& input : graph.inputs()) {
    if (input.aliases >= 0) is_aliased[input.aliases] = is_aliased[input.value->index()] = true;
  }
  const bool mutates = !graph.exits(Exit::Kind::Mutation).empty();
  for (Buffer& buffer : program.buffers) {
    buffer.is_frozen =
        buffer.kind == Buffer::Kind::Input
            ? graph.inputs()[buffer.index].role != Input::Role::Argument &&
                  !changing.contains(graph.inputs()[buffer.index].label) &&
                  !(mutates && is_aliased[buffer.index])
            : buffer.kind == Buffer::Kind::Temporary || buffer.kind == Buffer::Kind::Constant;
  }
  for (const Exit& mutation : graph.exits(Exit::Kind::Mutation))
    program.buffers[mutation.input].is_frozen = false;

  std::vector<Accesses> touched;
  for (Step& step : program.steps) {
    step.is_frozen = is_repeatable(step) && !depends_on_sizes(step);
    touched.push_back(accesses(step));
  }
  // A step is frozen only if all its buffers are, and a buffer only if all its writers are. A late
  // writer can thus thaw earlier steps, so this repeats until nothing changes.
  const auto is_frozen = [&](int buffer) { return program.buffers[buffer].is_frozen; };
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (size_t i = 0; i < touched.size(); ++i) {
      bool& frozen = program.steps[i].is_frozen;
      frozen = frozen && std::ranges::all_of(touched[i].reads, is_frozen) &&
               std::ranges::all_of(touched[i].writes, is_frozen);
      for (const int buffer : touched[i].writes) {
        if (!frozen && std::exchange(program.buffers[buffer].is_frozen, false)) has_changed = true;
      }
    }
  }
  std::ranges::stable_partition(program.steps, &Step::is_frozen);
}

}  // namespace graphopt
