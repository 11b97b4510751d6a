// How the symbols follow from a call's inputs, and what they must then satisfy.
#pragma once

#include <vector>

#include "graphopt/graph.h"
#include "runtime/program.h"

namespace graphopt {

// The observed number is slope*symbol + rest, where those two use only earlier symbols.
struct Binding {
  Sym symbol;
  runtime::Observation observation;
  Linear form;
};

// Leaves out the symbols that no input determines.
std::vector<Binding> bind_symbols(const Graph& graph);

struct RuntimeCheck {
  Condition condition;
  std::string message;
};

// The bound symbols' ranges, and then the graph's guards.
std::vector<RuntimeCheck> runtime_checks(const Graph& graph, const std::vector<Binding>& bindings);

}  // namespace graphopt
