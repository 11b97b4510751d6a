// The built-in passes. None changes the type of a value that it keeps, or what outputs alias.
#pragma once

#include "graphopt/graph.h"

namespace graphopt {

/// Removes the nodes on which no exit and no effect depends.
void eliminate_dead_code(Graph& graph);

/// Merges nodes that compute the same thing, in either phase.
void eliminate_common_subexpressions(Graph& graph);

/// Removes the nodes that return their operand as it is.
void remove_identities(Graph& graph);

/// Computes, with libtorch, the small results that depend on constants alone.
void fold_constants(Graph& graph);

/// Starts each collective early and waits for it late, so that independent nodes run meanwhile.
void overlap_collectives(Graph& graph);

/// Rewrites each node into ops that have a lowering, or marks it opaque for libtorch to run.
void decompose(Graph& graph);

/// Chooses what forward saves, by a minimum cut of the bytes moved. Backward recomputes the rest.
/// With a budget below 1, it saves at most that share of the bytes, as far as pure ops allow.
void partition(Graph& graph, double memory_budget = 1);

}  // namespace graphopt
