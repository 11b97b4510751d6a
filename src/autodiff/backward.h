// The backward of a whole graph.
#pragma once

#include <vector>

#include "graphopt/builder.h"

namespace graphopt::autodiff {

// Gives a graph without a backward the one that autograd would, numbered as capture numbers it.
// `is_wanted` is by input. An input that no output's gradient reaches gets none.
void add_backward(Graph& graph, const std::vector<bool>& is_wanted);

// Builds the gradients of `pair`, by input, for the given inputs and, by output, tangents. What its
// backward needs of its forward is computed again.
std::vector<Value*> inline_backward(Builder& builder, const Graph& pair,
                                    const std::vector<Value*>& inputs,
                                    const std::vector<Value*>& tangents);
// The pair's inputs are the node's operands, and its outputs are the node's results.
std::vector<Value*> inline_backward(Builder& builder, const Graph& pair,
                                    const Derivation& derivation);

// By input, whether it needed no gradient when it was captured. Nothing if the graph does not say.
std::optional<std::vector<bool>> frozen_inputs(const Graph& graph);

// The origin of the nodes that differentiate this one.
Origin derivative_origin(const Node& node);

}  // namespace graphopt::autodiff
