// The checks of a call's tensors. Each throws a Failure that names the tensor, what was expected
// and what was found.
#pragma once

#include "runtime/sizes.h"
#include "runtime/strided.h"

namespace graphopt::runtime {

// Checks the inputs' dtypes and ranks, and works out the symbols.
std::vector<i64> read_symbols(const Program& program, const DLTensor* inputs);

// Checks the symbols' ranges and the graph's guards.
void check_symbols(const Program& program, const Sizes& sizes);

// `role` is "input " or nothing. Returns false if it must be copied to get the port's strides.
bool check_tensor(const Program& program, const Sizes& sizes, const PortEntry& port,
                  const DLTensor& tensor, const char* role);

// Checks that no input that has one of `written` among its flags shares memory with another.
void check_overlap(const Program& program, const DLTensor* inputs, unsigned written);

// As in "float32[2, 3]".
std::string describe_type(DLDataType dtype, std::span<const i64> sizes);

}  // namespace graphopt::runtime
