// Reads the blocks that say when a kernel takes a call: a target's `native`, and an op's `kernel`.
#pragma once

#include "graphopt/target.h"
#include "rules/language/expression_reader.h"

namespace graphopt::rules {

// What follows the names in a `native` line, for one of those names.
NativeOp parse_native(Lexer& lexer, const Functions& functions, OpTable& ops, std::string op,
                      const Token& head);

// From the word `kernel` on, for an op that is being declared.
NativeOp parse_kernel(Lexer& lexer, const Functions& functions, OpTable& ops, const Op& op);

}  // namespace graphopt::rules
