// The entries of libgraphopt_readers that ask libtorch how to differentiate a call.
#pragma once

#include <vector>

#include "graphopt/graph.h"

// `graph` is empty. If PyTorch defines the node's op in terms of others, it becomes those, from the
// node's operands to its results, and this returns true.
extern "C" bool graphopt_record_pieces(const graphopt::Node& node, graphopt::Graph& graph);

// `graph` is empty. Its inputs become the node's operands, its results and their tangents, without
// the nulls. Each of its outputs is the gradient of the operand that `operands` gives for it.
extern "C" void graphopt_record_derivative(const graphopt::Derivation& derivation,
                                           graphopt::Graph& graph, std::vector<size_t>& operands);
