// The safetensors file that goes with a graph's file: out.safetensors for out.json.
#pragma once

#include <filesystem>

#include "graphopt/graph.h"

namespace graphopt {

// If the graph says that it has stored weights. Without a folder to look in, they stay inputs.
void read_weights_beside(Graph& graph, const std::filesystem::path& graph_file);

// Whether a file can stand beside this one, which is so unless it is a stream or a device.
bool has_room_beside(const std::filesystem::path& graph_file);
void write_weights_beside(const Graph& graph, const std::filesystem::path& graph_file);

}  // namespace graphopt
