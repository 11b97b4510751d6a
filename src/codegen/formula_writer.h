// Writes sizes as C++ statements that notice an overflow, using support/size_arithmetic.h.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "graphopt/sym.h"

namespace graphopt {

// For the body of one function, which computes each formula and each part of one only once.
class FormulaWriter {
 public:
  using SymbolNamer = std::function<std::string(const Atom&)>;
  explicit FormulaWriter(SymbolNamer symbol) : symbol_(std::move(symbol)) {}

  // Each returns an expression, after adding the statements that it needs.
  std::string integer(const Sym& value);
  std::string real(const Real& value);
  std::string condition(const Condition& value);

  void statement(const std::string& text) { statements_ += "  " + text + "\n"; }
  // After any statement, `exact.overflowed` says whether an integer before it left 64 bits.
  [[nodiscard]] std::string statements() const { return "  Checked exact;\n" + statements_; }

 private:
  std::string compound(const Atom& atom);
  std::string polynomial(const Sym& value);

  SymbolNamer symbol_;
  std::map<Sym, std::string> names_;
  std::string statements_;
};

}  // namespace graphopt
