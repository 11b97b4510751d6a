// A phase's nodes as nested groups, each small enough to be drawn and read on its own.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::report {

struct Point {
  double x = 0;
  double y = 0;
};

// A node, or a group when it is closed.
struct Box {
  const Node* node = nullptr;
  int scope = -1;
  std::string title;
  std::string note;
  Point centre;
  Point size;
};

struct Arrow {
  int from = 0;  // among the scope's boxes
  int to = 0;
  std::vector<Point> curve;  // cubic pieces that share their ends
};

struct Scope {
  std::vector<Box> boxes;
  std::vector<Arrow> arrows;
  Point size;
};

// Appends the phase's scopes, and returns the outermost.
int add_scopes(const Graph& graph, Phase phase, std::vector<Scope>& scopes);

// Places the boxes and routes the arrows with Graphviz. Without that, it stacks the boxes and
// returns false.
bool lay_out(std::vector<Scope>& scopes);

}  // namespace graphopt::report
