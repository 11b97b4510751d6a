// Sizes that depend on the values in a tensor. Each is a symbol, which a graphopt::bind_size node
// gives its value while the graph runs, before any type uses it.
#pragma once

#include <optional>
#include <unordered_map>

#include "graphopt/builder.h"

namespace graphopt {

class LateSizes {
 public:
  // Adds the binding of `symbol`, which the call is the first to determine.
  void bind(Builder& builder, const Call& call, const Sym& symbol, Phase phase);
  // The call's results, computed from the positions in a mask that has been counted; or nothing.
  // Without `recorded`, they have the strides that they come with.
  std::optional<std::vector<Value*>> without_masks(Builder& builder, const Call& call,
                                                   const Types& recorded);

 private:
  void count(Builder& builder, Value* mask, const Shape& sizes, const Sym& symbol);

  // By mask: for each of its dims, the indices of its nonzero elements.
  std::unordered_map<const Value*, Arg::List> indices_;
};

}  // namespace graphopt
