// Tensors without data and symbolic numbers, on which libtorch's own code can run.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

at::Tensor stand_in(Recorder& recorder, Value* value);
// Null for a real tensor.
Value* value_behind(const at::Tensor& tensor);
// For an op that changes a tensor's shape in place.
void rebind(const at::Tensor& tensor, Value* value);

c10::IValue stand_in(Recorder& recorder, const Number& number);
// Nothing unless it is a real number, an integer or a bool.
std::optional<Number> number_behind(const c10::IValue& value);

DType from_torch(c10::ScalarType dtype);
c10::ScalarType to_torch(DType dtype);
// Of a real tensor.
TensorType type_of(const at::Tensor& tensor);

}  // namespace graphopt::readers
