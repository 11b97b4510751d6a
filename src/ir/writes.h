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

}  // namespace graphopt
