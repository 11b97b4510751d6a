// Ops that libtorch runs. It is loaded only when one of these needs it.
#pragma once

#include <dlpack/dlpack.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::ops {

// See OpTable::Resolver.
std::optional<Op> resolve_in_torch(const std::string& name, std::optional<Schema> schema);

// Whether libtorch is loaded in this process, as by a plugin, and has the op.
bool is_registered_here(const Op& op);

// Whether it is a custom op, which may hold on to a tensor after it returns.
bool may_keep_operands(const Op& op);

void lower_in_torch(Lowering& lowering, const Node& node);

// Runs a node that has no symbols. Operands and results are the storage of their dense types.
std::vector<std::string> run_in_torch(const Node& node,
                                      const std::vector<const std::string*>& operands);

// Runs a node on the memory that `tensor` gives for its operands and its used results.
void run_at_example_sizes(const Node& node, const std::function<DLTensor(const Value&)>& tensor);

}  // namespace graphopt::ops
