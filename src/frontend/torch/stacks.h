// Calls as libtorch's dispatcher takes and gives them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// Takes a full name, such as "aten.add.Tensor".
std::optional<c10::OperatorHandle> find_op(std::string name);

// `make` is asked once for each distinct value.
torch::jit::Stack stack_of(Recorder& recorder, const c10::FunctionSchema& schema,
                           std::span<const Arg> args,
                           const std::function<at::Tensor(Value*)>& make);

// Anything but a tensor is an undefined one.
std::vector<at::Tensor> flattened(c10::ArrayRef<c10::IValue> values);
// The opposite: one entry for each of the schema's returns.
std::vector<Arg> nested_as_returns(const c10::FunctionSchema& schema, const Results& results);

}  // namespace graphopt::readers
