// TorchScript's operators on sizes, whose own definitions take only plain integers.
#pragma once

#include <functional>
#include <string_view>

#include "frontend/torch/interception.h"

namespace graphopt::readers {

// Whether it has replaced the operands on the stack by the result. `kind` is as "aten::size".
bool compute_in_script(Recorder& recorder, const Interception& interception, std::string_view kind,
                       torch::jit::Stack& stack);

// Tensor.tolist, which gives a list of this type.
c10::IValue list_in_script(Recorder& recorder, Value* value, const c10::TypePtr& type);

// torch.tensor of numbers or of nested lists. `run` is that operator itself.
void make_tensor_in_script(Recorder& recorder, torch::jit::Stack& stack,
                           const std::function<void()>& run);

// A symbolic number as a plain one of its kind, and anything else as it is.
c10::IValue with_plain_number(const c10::IValue& value);

}  // namespace graphopt::readers
