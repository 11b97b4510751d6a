#include "runtime/frozen_keys.h"

#include <bit>
#include <unordered_map>

namespace graphopt::runtime {

FrozenKeys::FrozenKeys(const Program& program, const Sizes& sizes)
    : program_(program), allocations_(program.allocations.count) {
  std::unordered_map<std::string_view, int> namesakes;
  for (const PortEntry& input : program.inputs) {
    const std::string_view name = input.name;
    inputs_.push_back(KeyText().add_all<char>(name).add(namesakes[name]++).key());
  }
  for (const StepEntry& step : std::span(program.steps.data, program.frozen_steps)) {
    const std::span tensors(program.tensors.data + step.tensors.first, step.tensors.count);
    KeyText text;
    text.add(std::bit_cast<uintptr_t>(step.kernel), std::bit_cast<uintptr_t>(step.make_routine))
        .add_all<char>(std::string_view(step.text))
        .add_all(std::span(sizes.integers).subspan(step.integers.first, step.integers.count))
        .add_all(std::span(sizes.reals).subspan(step.reals.first, step.reals.count));
    // Each program numbers its branches and loops for itself.
    if (program.subprograms.count > 0) text.add(program.identity);
    for (const TensorEntry& tensor : tensors) describe(tensor, sizes, text);
    // The tables do not say which tensors a step writes, so each gets a new key.
    const u64 key = text.key();
    for (size_t slot = 0; slot < tensors.size(); ++slot) {
      if (tensors[slot].storage == Storage::Arena)
        allocations_[tensors[slot].index] = KeyText().add(key, slot).key();
    }
  }
}

u64 FrozenKeys::of_storage(const TensorEntry& tensor) const {
  if (tensor.storage == Storage::Input) return inputs_[tensor.index];
  if (tensor.storage == Storage::Arena) return allocations_[tensor.index];
  return tensor.storage == Storage::Constant
             ? reinterpret_cast<uintptr_t>(program_.constants[tensor.index].data)
             : 0;
}

void FrozenKeys::describe(const TensorEntry& tensor, const Sizes& sizes, KeyText& text) const {
  text.add(of_storage(tensor), tensor.dtype_code, tensor.dtype_bits)
      .add_all(std::span(sizes.integers).subspan(tensor.type.first, tensor.type.count));
}

}  // namespace graphopt::runtime
