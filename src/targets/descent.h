// Where each node of a decomposition came from, so that the ops without a way down can be reported
// as the model has them.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::targets {

class Descent {
 public:
  // `way` is the address of whatever replaced `parent`.
  void add_piece(const Node& piece, const Node& parent, const void* way);
  // Whether the node comes from something that `way` replaced.
  [[nodiscard]] bool has_taken(const Node& node, const void* way) const;

  void note_refusal(const Node& node, const std::string& reason);
  void add_dead_end(const Node& node) { dead_ends_.push_back(&node); }
  // Throws an UnsupportedError that lists those still in the graph.
  void refuse_dead_ends(const std::string& target) const;

 private:
  struct Step {
    const Node* parent;
    const void* way;
  };

  // The node, its parent and so on.
  [[nodiscard]] std::vector<const Node*> lineage(const Node& node) const;

  std::unordered_map<const Node*, Step> steps_;
  std::unordered_map<const Node*, std::string> refusals_;
  std::vector<const Node*> dead_ends_;
};

}  // namespace graphopt::targets
