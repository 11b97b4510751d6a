// The safetensors file that goes with a graph's file: out.safetensors for out.json.
#pragma once

#include <filesystem>

#include "graphopt/graph.h"

namespace graphopt {

std::filesystem::path weights_path(std::filesystem::path graph_file);

// If the graph has stored weights, reads them and returns their file. A graph that came through a
// pipe has no folder to look in, so its weights stay ordinary inputs.
std::filesystem::path read_weights_beside(Graph& graph, const std::filesystem::path& graph_file);

// If `file` holds the graph's weights already, makes the graph refer to it and returns true.
bool adopt_weights_file(Graph& graph, const std::filesystem::path& file);

// Throws if `file` exists and is not as graphopt wrote it.
void check_replaceable(const Graph& graph, const std::filesystem::path& file);

}  // namespace graphopt
