// Edits that keep a graph in order, at a cost that depends on the edit and not on the graph.
#pragma once

#include <span>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

// Makes `user` read `to` wherever it reads `from`.
void redirect(Node& user, Value* from, Value* to);

// Each node once.
std::vector<Node*> users_of(const Value& value);

void sort_by_position(Graph& graph, std::vector<Node*>& nodes);
// Null for an empty list. Null nodes do not count.
Node* earliest(Graph& graph, std::span<Node* const> nodes);
Node* latest(Graph& graph, std::span<Node* const> nodes);

// Those of `nodes`, and of all that depends on them, that do not come after `limit`; in order.
std::vector<Node*> dependents_up_to(Graph& graph, std::vector<Node*> nodes, const Node& limit);

// Erases those of the nodes that are unused, and whatever only they used.
void erase_unused(Graph& graph, std::vector<Node*> nodes);

// The forward nodes that view the value, directly or not. Each follows the one that it views.
std::vector<Node*> forward_views_of(const Value& value);

// Moves to backward those of the forward nodes that only backward needs and that can run there.
// Returns them.
std::vector<Node*> sink_to_backward(Graph& graph, std::vector<Node*> nodes);

// Has backward take its own views of the value, so that it uses none of forward's.
void repeat_views_in_backward(Graph& graph, Value& value);

// Puts each node after its operands, and backward after forward. Throws an InputError for a cycle.
void sort_graph(Graph& graph);

}  // namespace graphopt::rules
