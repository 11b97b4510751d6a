// The checks of a call's tensors. Each throws a Failure that names the tensor, what was expected
// and what was found.
#pragma once

#include "runtime/sizes.h"

namespace graphopt::runtime {

// Checks the inputs' dtypes and ranks, and works out the symbols.
std::vector<i64> read_symbols(const Program& program, const DLTensor* inputs);

// Checks the symbols' ranges and the graph's guards.
void check_symbols(const Program& program, const Sizes& sizes);

// `role` is "input " or nothing.
void check_tensor(const Program& program, const Sizes& sizes, const PortEntry& port,
                  const DLTensor& tensor, const char* role);

// Checks that no input that has one of `written` among its flags shares memory with another.
void check_overlap(const Program& program, const Sizes& sizes, const DLTensor* inputs,
                   unsigned written);

inline char* first_element(const DLTensor& tensor) {
  return static_cast<char*>(tensor.data) + tensor.byte_offset;
}

}  // namespace graphopt::runtime
