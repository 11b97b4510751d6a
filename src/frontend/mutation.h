// Brings ops that write to their arguments into the IR's functional form, in which such an op
// leaves its arguments alone, and its last results are their new values.
#pragma once

#include <vector>

#include "graphopt/builder.h"

namespace graphopt {

// Reads auto_functionalized or auto_functionalized_v2. Returns a value or null per recorded result.
std::vector<Value*> add_auto_functionalized(Builder& builder, const Op& op, Keywords keywords,
                                            bool is_v2, const Types& recorded, const Origin& origin,
                                            Phase phase);

// Those of a node that really writes. One that is an argument, as that of add_ is, is that value.
std::vector<Value*> results_of_writer(const Node& node);

// `writers` really write: every later use of what they write, or of a view of it, sees the change.
void functionalize(Graph& graph, const std::unordered_set<const Node*>& writers);

}  // namespace graphopt
