#pragma once

#include <memory>
#include <vector>

#include "graphopt/graph.h"
#include "ir/inlining.h"

namespace graphopt {

// A copy of the graph over `symbols`, in whose terms `values` gives the old ones. It has `guards`
// before its own, and a guard that the new examples break is an InputError.
std::unique_ptr<Graph> substitute_symbols(const Graph& graph, std::vector<Sym> symbols,
                                          const Sym::Substitution& values,
                                          const std::vector<Guard>& guards,
                                          const std::shared_ptr<OpTable>& ops);

// `to` is empty, and has the same op table.
void copy_graph(const Graph& from, Graph& to);

// Whether the symbol's value comes from the data.
bool is_late(const Graph& graph, const Atom& symbol);

}  // namespace graphopt
