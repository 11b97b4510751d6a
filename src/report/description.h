// What a library says about itself, and `graphopt inspect` about a graph.
#pragma once

#include <string>
#include <string_view>

#include "format/json_args.h"
#include "graphopt/compile.h"

namespace graphopt {

// Where a library keeps that.
inline constexpr std::string_view kDescriptionSection = ".graphopt";

Json describe_graph(const Graph& graph, const Report& report);
std::string describe_library(const Graph& graph, const CompileOptions& options,
                             const Report& report);
// Throws an InputError unless graphopt compiled it.
Json description_in(std::string_view library);

}  // namespace graphopt
