// The graph format of docs/format.md.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "graphopt/graph.h"

namespace graphopt {

inline constexpr int kFormatVersion = 1;

/// Joins a file's two graphs into one, and verifies it. `file` is for messages.
std::unique_ptr<Graph> parse_json(std::string_view text, std::shared_ptr<OpTable> ops,
                                  const std::string& file = "<json>");

/// Splits the graph again. What forward saves follows from what backward uses.
std::string to_json(const Graph& graph);

}  // namespace graphopt
