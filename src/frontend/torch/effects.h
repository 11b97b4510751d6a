// What an op may do besides computing tensors. Any effect that a graph cannot hold is refused.
#pragma once

#include <string_view>

#include "graphopt/graph.h"

namespace graphopt::readers {

// Whether graphopt has a definition of it.
inline bool is_built_in(const Op& op) { return op.lower || op.decompose || op.covers; }
// Whether it finds its operand's elements by strides of its own, as as_strided does.
bool addresses_storage(const Op& op);

// Whether `word` is one of the `words`, which spaces separate.
bool is_among(std::string_view word, std::string_view words);

// For a call that the model itself makes.
void refuse_unknown_effects(const Call& call);
// For a call that is about to become a node as it is.
void refuse_effects_lost_in_a_node(const Call& call);

}  // namespace graphopt::readers
