// The stages from an optimized graph to its source.
#pragma once

#include <set>
#include <string>

#include "codegen/backend.h"
#include "driver/stages.h"

namespace graphopt {

// What a graph cannot tell of the library that it is in.
struct Surroundings {
  bool is_subgraph = false;
  std::set<std::string> changing;  // the labels of the parameters and buffers that are state
};

// For the compilations that serve another.
CompileOptions unobserved(CompileOptions options);

std::unique_ptr<Backend> backend_for(const CompileOptions& options);

Source generate(const Graph& graph, const CompileOptions& options, Stages& stages,
                const Surroundings& around);

}  // namespace graphopt
