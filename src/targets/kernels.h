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

}  // namespace graphopt::targets
