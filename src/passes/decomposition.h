#pragma once

#include <vector>

#include "graphopt/target.h"

namespace graphopt {

// Gives a replacement the type that `original` has. It gets storage of its own too, unless its id
// is `first_new_value` or later.
Value* conform(Builder& builder, Value* replacement, const Value& original, size_t first_new_value);

// Takes down what later passes have added to a decomposed graph: any node that is not among
// `partitioned`, and the copies that partitioning saves. The rest must not get a kernel twice.
void decompose_additions(Graph& graph, const Target& target, const std::vector<Node*>& partitioned);

// Puts their formulas in the place of the ops that have one, and are chosen.
void spell_out_formulas(Graph& graph, const std::function<bool(const Op&)>& is_chosen);

// Spells copies, filled tensors and the like as ATen ops.
void expand_internal_ops(Graph& graph, const Target& target);

// Decomposes nothing, and only marks the nodes that graphopt knows no more of than their types.
void leave_whole(Graph& graph);

}  // namespace graphopt
