// How a model takes its arguments and gives its results, as python/graphopt/_structure.py reads it,
// and where its nodes came from.
#pragma once

#include <string>
#include <vector>

#include "format/json_args.h"
#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// `type` is "module:name".
Json describe_container(const std::string& type, Json context, std::vector<Json> items);
Json describe_constant(const Arg& value);
// These add the output.
Json describe_output(Recorder& recorder, Value* value);
Json describe_output(Recorder& recorder, const Number& number);

Json named(const std::string& name, const Json& description);
void set_convention(Recorder& recorder, const std::vector<Json>& arguments, const Json& result);
// Lets the library copy an input that has other strides.
void allow_any_strides(Graph& graph);

// Whether a file of a stack trace is PyTorch's own, or generated, and so of no help to a user.
bool is_library_file(std::string_view path);
// "model.py:41"
std::string source_line(std::string_view path, std::string_view line);

}  // namespace graphopt::readers
