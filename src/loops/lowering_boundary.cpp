// The buffers that the caller owns: inputs, tangents, outputs and gradients.
#include <algorithm>

#include "loops/access.h"
#include "loops/lowering.h"
#include "support/format.h"

namespace graphopt {
namespace {

// A tensor whose elements overlap can be stored only if they are all equal, as in `full`.
bool can_be_stored_as_declared(const Value& value) {
  return !may_overlap(value.type()) ||
         (value.producer() != nullptr && value.producer()->op().name() == "graphopt.full.default");
}

}  // namespace

Strided Lowering::new_result(Buffer::Kind kind, size_t index, const TensorType& type,
                             const std::string& name) {
  program_.buffers.push_back({kind, static_cast<int>(index), type.dtype,
                              kind == Buffer::Kind::Output ? storage_span(type) : type.numel(),
                              name});
  return {static_cast<int>(program_.buffers.size()) - 1, type};
}

void Lowering::bind_inputs() {
  const auto bind = [&](Buffer::Kind kind, const Value* value, const TensorType& type) {
    return *(state(value).memory = new_result(kind, value->index(), type, value->name()));
  };
  for (const Input& input : graph_.inputs()) {
    bind(Buffer::Kind::Input, input.value, at_start(input.value->type()));
  }
  for (const Exit& mutation : graph_.exits(Exit::Kind::Mutation)) {
    state(graph_.inputs()[mutation.input].value).is_being_updated = true;
  }
  for (const Constant& constant : graph_.constants()) {
    if (constant.value->is_used())
      bind(Buffer::Kind::Constant, constant.value, constant.value->type());
  }
  for (const Tangent& tangent : graph_.tangents()) {
    program_.tangents.push_back(
        bind(Buffer::Kind::Tangent, tangent.value, densified(tangent.value->type())));
  }
}

// The output's place in an input's buffer, if it is a view of that input. If the input is mutated,
// the graph shows the output as a view of the value that is written to the input.
std::optional<Strided> Lowering::as_view_of_input(const Exit& output) {
  Value* base = consumers_.base(output.value);
  const Value* input = base->kind() == Value::Kind::Input ? base : nullptr;
  const Value* whole = input;
  for (const Exit& exit : graph_.exits()) {
    if (exit.kind == Exit::Kind::Mutation && exit.input == output.input &&
        consumers_.base(exit.value) == base) {
      input = graph_.inputs()[exit.input].value;
      whole = exit.value;
    }
  }
  if (input == nullptr) return std::nullopt;
  const Strided memory = *state(input).memory;
  const TensorType& source = whole->type();
  Strided view{memory.buffer, output.value->type()};
  view.type.offset = view.type.offset - source.offset;
  if (same_strides(source.sizes, source.strides, memory.type.strides)) return view;
  if (!is_dense(source) || view.type.numel() == 0) return std::nullopt;

  const DimOrder order = memory_order(source.sizes, source.strides);
  Shape sizes;
  for (const int dim : order) sizes.push_back(source.sizes[dim]);
  const Index in_order = delinearize(load(view, axes(view.type.sizes))->index, sizes);
  Index index(order.size());
  for (size_t i = 0; i < order.size(); ++i) index[order[i]] = in_order[i];
  return as_strided_load(load(memory, index), view.type.sizes);
}

// Each output gets the strides, the offset and the sharing of storage that it had in eager.
void Lowering::plan_outputs() {
  for (const Exit& output : graph_.exits(Exit::Kind::Output)) {
    const Value* base = consumers_.base(output.value);
    const TensorType& type = output.value->type();
    const size_t index = program_.outputs.size();
    Strided view{0, type};
    if (const auto alias = as_view_of_input(output)) {
      view = *alias;
    } else if (can_be_stored_as_declared(*base) && type.numel() != 0) {
      auto& storage = state(base).destination;
      if (!storage)
        storage = new_result(Buffer::Kind::Output, index, at_start(base->type()), base->name());
      view.buffer = storage->buffer;
      view.type.offset = type.offset - base->type().offset;
    } else {
      auto& storage = state(output.value).destination;
      if (!storage)
        storage = new_result(Buffer::Kind::Output, index, densified(type), output.value->name());
      view = *storage;
    }
    program_.outputs.push_back(std::move(view));
  }
}

// Autograd adopts a gradient's storage, so no two gradients may share one. If a gradient is a dense
// view of all of its base, the base is computed directly in the gradient's buffer.
void Lowering::plan_gradients() {
  for (const Exit& gradient : graph_.exits(Exit::Kind::Gradient)) {
    const TensorType& type = gradient.value->type();
    const Value* base = consumers_.base(gradient.value);
    const Strided result = new_result(Buffer::Kind::Gradient, program_.gradients.size(),
                                      densified(type), gradient.value->name());
    program_.gradients.push_back(result);
    if (base->producer() != nullptr && base->phase() == Phase::Backward &&
        !state(base).destination && is_dense(type) && is_dense(base->type()) &&
        type.numel() == base->type().numel()) {
      state(base).destination = Strided{result.buffer, at_start(base->type())};
    }
  }
}

bool Lowering::is_mutated(int buffer) const {
  const Buffer& storage = program_.buffers[buffer];
  return storage.kind == Buffer::Kind::Input &&
         is_being_updated(graph_.inputs()[storage.index].value);
}

void Lowering::finish_forward() {
  for (const Exit& output : graph_.exits(Exit::Kind::Output)) {
    for (const Value* value : {consumers_.base(output.value), output.value}) {
      State& result = state(value);
      if (!result.destination) continue;
      if (!result.memory || result.memory->buffer != result.destination->buffer) {
        copy(value, *result.destination);
      }
      result.destination.reset();
    }
  }
  for (Value* saved : graph_.saved()) {
    const Value* base = consumers_.base(saved);
    if (state(base).is_load && !state(base).memory) {
      // This value merely reads another buffer. Backward can read that buffer instead of a copy, if
      // it is no larger and nothing changes it meanwhile.
      const int source = element(base)->id;
      if (!is_mutated(source) && program_.buffers[source].kind != Buffer::Kind::Output &&
          program_.buffers[source].elements.example() <= example_elements(*base)) {
        continue;
      }
    }
    realize(base);
  }
}

void Lowering::finish_gradients() {
  const std::vector<Exit> gradients = graph_.exits(Exit::Kind::Gradient);
  for (size_t i = 0; i < gradients.size(); ++i) {
    const auto& memory = state(consumers_.base(gradients[i].value)).memory;
    if (!memory || memory->buffer != program_.gradients[i].buffer) {
      copy(gradients[i].value, program_.gradients[i]);
    }
  }
}

}  // namespace graphopt
