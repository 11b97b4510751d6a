// Runs nodes one by one in libtorch, at the example sizes.
#pragma once

#include <map>
#include <vector>

#include "graphopt/graph.h"
#include "ops/host_tensor.h"

namespace graphopt::ops {

using HostTensors = std::map<const Value*, HostTensor>;

HostTensor tensor_of(const Constant& constant);

// `tensors` has the node's operands, and gets its results.
void interpret(const Node& node, HostTensors& tensors);

}  // namespace graphopt::ops
