// The graphs that a file has beside its main one, for sizes at which the model behaves differently.
#pragma once

#include <string>
#include <string_view>

#include "frontend/reading.h"

namespace graphopt {

// Reads them from the JSON that gave `model.graph`, whose weights and metadata they get.
void read_cases(Model& model, std::string_view text, const std::string& name);

// Leaves the graphs that the hints fit. Throws the main one's error if that is none.
void specialize_cases(Model& model, const std::vector<ShapeHint>& hints);

// Whether a caller need not know which of the two runs.
bool have_same_ports(const Graph& a, const Graph& b);

// The JSON of a graph and its cases.
std::string to_json(const Graph& graph, const std::vector<Graph*>& cases);

}  // namespace graphopt
