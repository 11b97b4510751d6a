// Reads size expressions, conditions and types, in the syntax that their to_string writes.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "graphopt/sym.h"
#include "graphopt/type.h"
#include "ir/arithmetic.h"
#include "ir/lexer.h"

namespace graphopt {

inline constexpr int kHighestRank = 64;

using SymbolScope = std::map<std::string, Sym, std::less<>>;

Expression parse_expression(Lexer& lexer, const SymbolScope& scope);
Sym parse_sym(Lexer& lexer, const SymbolScope& scope);
Real parse_real(Lexer& lexer, const SymbolScope& scope);
Condition parse_condition(Lexer& lexer, const SymbolScope& scope);
TensorType parse_type(Lexer& lexer, const SymbolScope& scope);

// Applies one of the above to all of `text`.
template <class Parser>
auto parse_whole(const Parser& parser, std::string_view text, const SymbolScope& scope) {
  Lexer lexer(text);
  auto result = parser(lexer, scope);
  if (!lexer.at_end()) lexer.fail_expecting("the end");
  return result;
}

// Checks a symbol's declaration, and adds it to `scope`.
Sym declare_symbol(SymbolScope& scope, const std::string& name, Interval bounds, int64_t example);

// Checks that a type from outside describes a tensor.
void check_type(const TensorType& type);

}  // namespace graphopt
