// Checks that eager's kernels make on the values in a tensor, for use in decompositions.
#pragma once

#include <string>
#include <utility>

#include "ops/var.h"

namespace graphopt::ops {

// `value`, whose computation fails with `message` wherever `holds`, broadcast to it, is false.
Var checked(const Var& value, const Var& holds, const std::string& message);

// Whether each element is from 0 to 1. NaN is not.
Var is_probability(const Var& x);

// The lowest and the highest finite value of a native dtype.
std::pair<double, double> finite_range(DType dtype);

}  // namespace graphopt::ops
