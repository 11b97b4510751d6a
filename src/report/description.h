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
Json describe_entry_point(const std::string& name, const Graph& graph,
                          const std::vector<Graph*>& cases, const CompileOptions& options,
                          const Report& report);
// That of its first entry point, with the others as "more_entries".
Json describe_library(std::vector<Json> entry_points, bool has_weights_beside);
std::string to_ascii(const Json& description);
// Throws an InputError unless graphopt compiled it.
Json description_in(std::string_view library);

}  // namespace graphopt
