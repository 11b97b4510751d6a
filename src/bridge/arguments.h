// Turns the JSON arguments of a call into the values that the boxed dispatcher takes.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <span>

namespace graphopt::bridge {

// What is passed when a call runs.
struct Slots {
  std::span<const at::Tensor> tensors;
  const int64_t* integers;
  const double* reals;
};

// Makes a new value each time, since an op may keep or change the lists that it is given.
using Argument = std::function<c10::IValue(const Slots&)>;

// Throws if `value` does not fit the parameter's type.
Argument parse_argument(const nlohmann::json& value, const c10::Argument& parameter,
                        size_t tensor_count);

}  // namespace graphopt::bridge
