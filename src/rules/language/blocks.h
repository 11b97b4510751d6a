// The lines and blocks that rule files and target files are made of.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "ir/lexer.h"
#include "rules/language/expression_reader.h"

namespace graphopt::rules {

inline void end_line(const Lexer& lexer) {
  if (!lexer.at_end() && !lexer.peek().starts_line) lexer.fail_expecting("the end of the line");
}

// A block holds the lines that are indented more than its head.
inline bool is_inside(const Lexer& lexer, const Token& head) {
  return !lexer.at_end() && lexer.peek().column > head.column;
}

inline Token take_name(Lexer& lexer, std::string_view what) {
  Token token = lexer.peek();
  lexer.take(Token::Kind::Name, what);
  return token;
}

// Tensor, Scalar? and the like, if one comes next.
std::optional<Variable> parse_variable_kind(Lexer& lexer);
// The parameters of a `def` or a `pattern`, up to the colon.
Function parse_parameters(Lexer& lexer, ExpressionReader& reader);
// From its parameters on.
Function parse_pattern(Lexer& lexer, const Functions& functions, const Token& head,
                       bool is_prelude);

// Whether "a, b =" comes next.
bool at_assignment(const Lexer& lexer);
// An `op` block's assignments, and the `return` that follows them.
OpFormula parse_op_formula(Lexer& lexer, const Functions& functions, const Token& head,
                           const Schema& schema);

// The lines of the `op` block that starts at `head`, from `results` or `backward` on.
OpBackward parse_op_backward(Lexer& lexer, const Functions& functions, const Token& head,
                             const Schema& schema);

using BlockReader = std::function<void(Lexer&, const Functions&)>;

// Reads the version, declares each `op` in `ops` and defines each `def` and `pattern`. Any other
// block is left to `read_block`.
void parse_blocks(std::string_view text, const std::string& file, OpTable& ops,
                  const BlockReader& read_block);

}  // namespace graphopt::rules
