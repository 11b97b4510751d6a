// The arguments that eager's CPU kernels insist on, beyond what tracing checks. A call that fails
// one of these tests is left to libtorch, which raises eager's own error when the graph runs. So a
// test that is too strict costs only speed.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "graphopt/op.h"

namespace graphopt::ops {

using CallTest = std::function<bool(const Call&)>;
using ParameterNames = std::vector<std::string_view>;

struct Requirement {
  std::string_view ops;  // base names of ATen ops, separated by spaces: "add sub"
  CallTest test;
};

// Adds each test to `covers`, for all overloads of its ops that the table has so far.
void restrict_to_valid_calls(OpTable& table, const std::vector<Requirement>& requirements);

// These tests pass over any named argument that the call lacks, or that is of another kind.

// Of tensors.
CallTest one_dtype(ParameterNames names);
CallTest dtype_among(ParameterNames names, std::vector<DType> allowed);
CallTest all_floats(ParameterNames names);
CallTest rank_within(const char* name, int lowest, int highest);

// Of tensors and numbers.
CallTest no_bool(ParameterNames names);

// Of numbers.
CallTest number_satisfies(const char* name, bool (*holds)(double));
inline bool is_not_negative(double x) { return x >= 0; }
inline bool is_not_zero(double x) { return x != 0; }
// For numbers that the kernel converts to the result's dtype.
CallTest fit_the_result(ParameterNames names);
// For numbers that the kernel converts to the dtype that it computes in.
CallTest fit_the_arithmetic(ParameterNames names);

// The opposite of c10::overflows, which lets a negative integer wrap around in an unsigned type.
bool number_fits(const Arg& number, DType dtype);
DType result_dtype_of(const Call& call);

}  // namespace graphopt::ops
