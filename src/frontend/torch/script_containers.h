#pragma once

#include <torch/csrc/jit/ir/ir.h>

namespace graphopt::readers {

// Whether it has run a node that builds, unpacks or tests a list, a tuple, a dict or an object.
bool run_container_node(torch::jit::Node& node, torch::jit::Stack& stack);

}  // namespace graphopt::readers
