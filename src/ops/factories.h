#pragma once

#include "ops/registry.h"

namespace graphopt::ops {

// The keyword arguments that every factory ends with.
inline constexpr std::string_view kTensorOptions =
    "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";

// The type that "size", "stride", "dtype" and "memory_format" ask for. "self" stands in for those
// that the call lacks.
TensorType factory_type(const Call& call, DType otherwise);

}  // namespace graphopt::ops
