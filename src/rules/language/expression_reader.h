// Reads the expressions and types of a rule file, which are written as in Python.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/lexer.h"
#include "rules/language/syntax.h"

namespace graphopt::rules {

// A `def` or a `pattern`. The first of its body's variables are its parameters.
struct Function {
  std::vector<std::string> parameters;
  std::vector<ExprRef> defaults;  // null where there is none
  ExprRef body;
  std::vector<Variable> variables;
  bool is_pattern = false;
};
using Functions = std::map<std::string, Function, std::less<>>;

// It holds the names of one rule, function or shape case.
class ExpressionReader {
 public:
  // The prelude also has spellings(), when() and reduction_number().
  ExpressionReader(Lexer& lexer, const Functions& functions, bool is_prelude = false)
      : lexer_(lexer), functions_(functions), is_prelude_(is_prelude) {}

  // It ends with its line, unless a bracket is open.
  ExprRef expression();
  // One expression, or a list of those that commas separate.
  ExprRef tuple();
  // Names that are new in a pattern's sizes are declared by it.
  TypeSyntax type(bool is_pattern);

  // `part` is the part of the pattern that the variable names, if any.
  ExprRef declare(const Token& name, Variable variable, ExprRef part = nullptr);
  // They take the first slots.
  void declare_parameters(const Schema& schema);
  void define(const Token& name, ExprRef meaning);
  // A variable without a name.
  int temporary();
  [[nodiscard]] ExprRef lookup(const Token& name) const;
  [[nodiscard]] const std::vector<Variable>& variables() const { return variables_; }

  [[nodiscard]] ExprRef make(const Token& at, Expr expr) const;
  [[nodiscard]] ExprRef item(const Token& at, ExprRef list, int64_t index) const;

 private:
  [[nodiscard]] ExprRef literal(const Token& at, Arg value) const;
  [[nodiscard]] ExprRef operation(const Token& at, const char* op,
                                  std::vector<ExprRef> operands) const;
  [[nodiscard]] bool continues_with(std::string_view text) const;
  template <class Element>
  void bracketed(std::string_view closer, const Element& element);

  ExprRef binary(int level);
  ExprRef unary();
  ExprRef postfix();
  ExprRef primary();
  ExprRef list(const Token& at, std::string_view closer);
  ExprRef list_element();
  ExprRef named();
  ExprRef member(const ExprRef& object);
  ExprRef subscript(const Token& at, ExprRef object);
  Expr arguments(std::vector<ExprRef> operands);
  ExprRef call(const Token& at, const std::string& name, Expr call);
  [[nodiscard]] ExprRef op_call(const Token& at, Expr call) const;
  ExprRef expand(const Token& at, const std::string& name, const Expr& call);
  ExprRef substitute(const Token& at, const std::string& name, const Expr& body,
                     std::vector<ExprRef>& arguments);

  Lexer& lexer_;
  const Functions& functions_;
  bool is_prelude_;
  std::map<std::string, ExprRef, std::less<>> scope_;
  std::vector<Variable> variables_;
  int open_brackets_ = 0;
  bool declares_sizes_ = false;
};

}  // namespace graphopt::rules
