// What libtorch can say about an op that graphopt has no definition of.
#pragma once

#include <string>

#include "readers/recorder.h"

namespace graphopt::readers {

// Whether PyTorch defines it only in terms of other ops.
bool is_composite(const Op& op);
// Runs that definition on tensors without data, and records the calls that it makes.
Results expand_composite(Recorder& recorder, const Op& op, const std::vector<Arg>& args);

// Whether the sizes of its results depend on its operands' values.
bool has_late_sizes(const Op& op);
// Runs the op on made-up data.
Types types_by_running(Recorder& recorder, const Call& call);

// "aten.add.Tensor" for "aten.add.out", or "" if there is none.
std::string overload_without_out(const Op& op);

}  // namespace graphopt::readers
