// Hands one node to a target: its operands in the layouts that it asks for, and then its kernel.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "graphopt/builder.h"
#include "graphopt/target.h"

namespace graphopt::targets {

// The arguments with which `native` takes the node, or why it does not. Copies that it turns out
// not to need are left dead.
std::variant<std::vector<Arg>, std::string> offer(Builder& builder, const Node& node,
                                                  const NativeOp& native);

// What stands for each of the node's results, with its dtype and sizes. `args` are from `offer`.
std::vector<Value*> hand_over(Builder& builder, const Node& node, const NativeOp& native,
                              std::vector<Arg> args);

// The C function that runs a decomposed node, or null.
std::shared_ptr<const NativeFunction> function_for(const Target& target, const Node& node);

// Why the call has nothing to run it, if its op has only native kernels and none takes the call.
std::string refusal_by_kernels(const Call& call);

}  // namespace graphopt::targets
