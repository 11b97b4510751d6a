// How the symbols follow from a call's inputs and data, and what they must then satisfy.
#pragma once

#include <optional>
#include <vector>

#include "codegen/kernel.h"
#include "graphopt/graph.h"
#include "runtime/program.h"

namespace graphopt {

// The observed number is slope*symbol + rest, where those two use only earlier symbols.
struct Binding {
  Sym symbol;
  runtime::Observation observation;
  Linear form;
};

// A symbol that a launch reads from a tensor.
struct LateBinding {
  Sym symbol;
  std::optional<Sym> limit;
  int launch = 0;
};

struct RuntimeCheck {
  Condition condition;
  std::string message;
};

class SymbolBindings {
 public:
  // Leaves out the symbols that nothing determines.
  SymbolBindings(const Graph& graph, const std::vector<Launch>& launches);

  std::vector<Binding> early;
  std::vector<LateBinding> late;
  // The symbols' ranges, the graph's guards, and that each `room_for` is enough.
  std::vector<RuntimeCheck> checks;

  // Among all that are bound, the early ones first.
  [[nodiscard]] size_t position_of(const Atom& symbol) const;
  // How many late symbols must be known to evaluate it.
  [[nodiscard]] size_t stage_of(const Condition& condition) const;
  // The most that `bytes` can come to, in terms of the early symbols.
  Sym room_for(const Sym& bytes);
};

}  // namespace graphopt
