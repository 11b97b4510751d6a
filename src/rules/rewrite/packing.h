// Changes the form in which backward gets a forward value.
#pragma once

#include "graphopt/builder.h"
#include "rules/match/site.h"
#include "rules/rewrite/retyping.h"

namespace graphopt::rules {

// Whether backward reads the value's elements, through views or not.
bool is_saved(Value& value);

// Has backward read, in place of the site's output, what the rule unpacks. Without an 'unpack' it
// reads what the rule packs. Returns the nodes that it added.
std::vector<Node*> unpack_in_backward(Graph& graph, Site& site, Retyper& retyper);

// Packed values pass through a pin, which keeps the partition from saving their operands instead.
bool is_pin(const Node& node);
void remove_pins(Graph& graph);

}  // namespace graphopt::rules
