#pragma once

#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

inline bool is_in_forward(const Value& value) {
  const Node* producer = value.producer();
  return producer == nullptr || (!producer->is_erased() && producer->phase == Phase::Forward);
}

// The graph's modules, without the arguments that passes have removed from forward.
inline std::vector<Module> modules_in_forward(const Graph& graph) {
  Declarations declarations = {.modules = graph.modules};
  declarations.map_module_arguments([](Value* value) {
    const bool is_unwritten = value->kind() == Value::Kind::Constant && !value->is_used();
    return is_in_forward(*value) && !is_unwritten ? value : nullptr;
  });
  return std::move(declarations.modules);
}

}  // namespace graphopt
