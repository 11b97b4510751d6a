// Gives each site that draws random numbers a key, so that its numbers are a pure function.
//
// A site's key depends only on the call's seed and on the site's place among those of the graph as
// it was captured. So it draws the same numbers whatever is fused, eliminated or recomputed.
#pragma once

#include <array>
#include <vector>

#include "graphopt/graph.h"
#include "graphopt/target.h"

namespace graphopt::targets {

class DrawSites {
 public:
  explicit DrawSites(const Graph& graph);

  // After a rewrite: the new nodes that draw take the places of the matched ones that are gone.
  void follow(const std::vector<Node*>& matched, const std::vector<Node*>& added);

  // Adds one graphopt::random_keys node to each phase that has sites, and replaces each site by
  // pure ops. It does nothing if one of the ops involved is kept, or the target runs it otherwise.
  void give_keys(Graph& graph, const Target& target) const;

 private:
  // By phase. An entry is null where a rewrite has put no draw in a site's place.
  std::array<std::vector<Node*>, 2> sites_;
};

}  // namespace graphopt::targets
