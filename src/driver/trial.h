// One training step on made-up inputs, by libtorch or by a compiled library.
#pragma once

#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// The elements of a tensor that a caller sees, in row-major order.
struct Observation {
  std::string name;
  Exit::Kind kind;
  std::vector<double> elements;
};

// Both give the graph's outputs, its gradients, and then the inputs that it writes.
std::vector<Observation> try_in_torch(const Graph& graph);
// `library` was compiled from `graph`, or from a rewrite of it.
std::vector<Observation> try_library(const Graph& graph, const std::string& library);

}  // namespace graphopt
