// The weights that came inside a model's file, on their way to and from safetensors.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "graphopt/graph.h"

namespace graphopt {

bool has_weights(const Graph& graph);

// A hash of the weights' labels, types and values. A graph and its weights' file both hold this id.
std::string identify_weights(const Graph& graph);
// The id in a safetensors file's metadata. A program that edited the weights may have left it
// there.
std::optional<std::string> weights_id_of(std::string_view file);

// Whether the file has each of the graph's stored weights, with the same value.
bool holds_weights_of(const Graph& graph, std::string_view file);
// Whether the file is as graphopt wrote it, for this graph or another.
bool is_unedited(const Graph& graph, std::string_view file);
// The checksums that the file's metadata may hold if it is unedited: today's, and then the first
// release's. There are none for a damaged file.
std::vector<std::string> checksums_of(std::string_view file);

// Gives each parameter and buffer its value. `was_read` is told of each part that it is done with.
void read_safetensors(Graph& graph, std::string_view file, void (*was_read)(std::string_view));

// The type itself if it is dense, and otherwise the row-major one; at the start of its storage.
TensorType dense_type_like(TensorType type);
// The elements that `from` describes in `storage`, as the storage of the dense type `to`.
std::string relaid(std::string_view storage, const TensorType& from, const TensorType& to);

}  // namespace graphopt
