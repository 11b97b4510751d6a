// In the IR, an op that writes to its arguments is a function too: it leaves them alone, and its
// last results are their new values. Results that its schema says are those arguments are left out.
#pragma once

#include <algorithm>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

inline bool writes_arguments(const Op& op) {
  return std::ranges::any_of(op.schema.parameters, &Parameter::is_written);
}

// In the order of their new values.
inline std::vector<Value*> written_operands(const Call& call) {
  std::vector<Value*> written;
  for (size_t i = 0; i < call.args().size(); ++i) {
    if (call.op().schema.parameters[i].is_written)
      call.args()[i].for_each_value([&](Value* value) { written.push_back(value); });
  }
  return written;
}

// Whether the node gives an input its final value. Its place in the graph then says which failures
// the write comes before, so no earlier node may stand in for it.
inline bool is_write_to_input(const Graph& graph, const Node& node) {
  return std::ranges::any_of(node.results(), [&](const Value* result) {
    return result != nullptr && std::ranges::any_of(result->exits(), [&](int exit) {
             return graph.exits()[exit].kind == Exit::Kind::Mutation;
           });
  });
}

}  // namespace graphopt
