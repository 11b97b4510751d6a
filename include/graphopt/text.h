// The text form of a graph. docs/ir.md has its grammar.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "graphopt/graph.h"

namespace graphopt {

struct TextOptions {
  /// Without these two, the text is shorter and no longer says everything.
  bool types = true;
  bool origins = true;
};

std::string to_text(const Graph& graph, TextOptions options = {});

/// For Graphviz, with a cluster for each phase and module.
std::string to_dot(const Graph& graph);

/// Reads and verifies a graph. `file` is for messages.
std::unique_ptr<Graph> parse_text(std::string_view text, std::shared_ptr<OpTable> ops,
                                  const std::string& file = "<text>");

}  // namespace graphopt
