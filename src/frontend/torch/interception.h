// Diverts to a Recorder every op that libtorch's code calls.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <functional>

#include "frontend/torch/stand_ins.h"

namespace graphopt::readers {

class Interception {
 public:
  // Gives the value that a real tensor is in the graph.
  using Importer = std::function<Value*(const at::Tensor&)>;

  // Without an importer, a real tensor is a literal.
  explicit Interception(Recorder& recorder, Importer importer = {});

  // Replaces the arguments on the stack by the results.
  void record(const c10::FunctionSchema& schema, torch::jit::Stack& stack) const;

  [[nodiscard]] Value* to_value(const at::Tensor& tensor) const;
  [[nodiscard]] Arg to_arg(const c10::IValue& value, const c10::Type& type) const;

  // Ops are diverted only while this runs `action`.
  void divert(const std::function<void()>& action) const;

 private:
  Recorder& recorder_;
  Importer importer_;
};

// `tensor` gives what stands for each value.
c10::IValue from_arg(Recorder& recorder, const Arg& arg, const c10::TypePtr& type,
                     const std::function<at::Tensor(Value*)>& tensor);

// A real tensor's elements, with the dense type that they have.
std::pair<TensorType, std::string> contents_of(const at::Tensor& tensor);

// Throws graphopt's error for the exception that is being handled.
[[noreturn]] void rethrow_torch_error();

}  // namespace graphopt::readers
