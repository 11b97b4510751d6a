// Reads a `pattern` block, which names the spellings of one formula. docs/patterns.md describes it.
#include <algorithm>

#include "rules/language/blocks.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

class PatternParser {
 public:
  PatternParser(Lexer& lexer, const Functions& functions, bool is_prelude)
      : lexer_(lexer), reader_(lexer, functions, is_prelude) {}

  Function run(const Token& head) {
    Function function = parse_parameters(lexer_, reader_);
    parameter_count_ = function.parameters.size();
    for (end_line(lexer_); is_inside(lexer_, head); end_line(lexer_)) statement();
    if (forms_.empty()) lexer_.fail_at(head, "a pattern needs a 'match'");
    std::vector<ExprRef> outputs;
    for (size_t i = 0; i < forms_[0].outputs.size(); ++i) outputs.push_back(output(head, i));
    function.body =
        outputs.size() == 1 ? outputs[0] : reader_.make(head, {Expr::Kind::List, "", outputs});
    function.variables = reader_.variables();
    function.is_pattern = true;
    return function;
  }

 private:
  struct Form {
    std::vector<ExprRef> outputs;
    std::vector<ExprRef> clauses;
  };

  void statement() {
    const Token keyword = lexer_.peek();
    if (lexer_.peek_second().text == "=") return assignment();
    if (lexer_.accept("capture")) {
      for (bool more = true; more; more = lexer_.accept(",")) capture();
    } else if (lexer_.accept("match")) {
      forms_.push_back({expressions()});
      if (forms_.size() > 1 && (forms_[0].outputs.size() > 1 || forms_.back().outputs.size() > 1))
        lexer_.fail_at(keyword, "a pattern with several outputs has one 'match'");
    } else if (forms_.empty() || !built_.empty()) {
      lexer_.fail_expecting(forms_.empty() ? "an assignment, 'capture' or 'match'"
                                           : "the end of the block");
    } else if (lexer_.accept("where")) {
      forms_.back().clauses.push_back(reader_.expression());
    } else if (lexer_.accept("with")) {
      const Token name = take_name(lexer_, "a parameter");
      const ExprRef parameter = reader_.lookup(name);
      if (parameter->kind != Expr::Kind::Variable ||
          std::cmp_greater_equal(parameter->slot, parameter_count_))
        lexer_.fail_at(name, "'with' gives a parameter of the pattern its value");
      lexer_.expect("=");
      forms_.back().clauses.push_back(
          reader_.make(name, {Expr::Kind::List, Expr::kWith, {parameter, reader_.expression()}}));
    } else if (lexer_.accept("return")) {
      built_ = expressions();
      if (built_.size() != forms_[0].outputs.size())
        lexer_.fail_at(keyword, "'return' must give as many values as 'match'");
    } else {
      lexer_.fail_expecting("an assignment, or one of capture, match, where, with and return");
    }
  }

  std::vector<ExprRef> expressions() {
    std::vector<ExprRef> all = {reader_.expression()};
    while (lexer_.accept(",")) all.push_back(reader_.expression());
    return all;
  }

  void assignment() {
    const Token name = take_name(lexer_, "a name");
    lexer_.take();
    const ExprRef value = reader_.expression();
    if (value->is_tensor) {
      reader_.declare(name, {}, value);
    } else {
      reader_.define(name, value);
    }
  }

  void capture() {
    const Token name = take_name(lexer_, "a name");
    Variable variable;
    if (lexer_.accept(":")) {
      const std::optional<Variable> kind = parse_variable_kind(lexer_);
      if (!kind) lexer_.fail_expecting("Tensor, Scalar, int, List, DType or Any");
      variable = *kind;
    }
    reader_.declare(name, variable);
  }

  // The clauses are checked once all outputs are found, so they go with any one of them.
  [[nodiscard]] ExprRef output(const Token& at, size_t index) const {
    Expr spellings{Expr::Kind::Either,
                   Expr::kSpellings,
                   {built_.empty() ? forms_[0].outputs[index] : built_[index]}};
    for (const auto& [outputs, clauses] : forms_) {
      Expr guarded{Expr::Kind::Either, Expr::kGuarded, {outputs[index]}};
      if (index == 0)
        guarded.operands.insert(guarded.operands.end(), clauses.begin(), clauses.end());
      spellings.operands.push_back(reader_.make(at, std::move(guarded)));
    }
    return reader_.make(at, std::move(spellings));
  }

  Lexer& lexer_;
  ExpressionReader reader_;
  size_t parameter_count_ = 0;
  std::vector<Form> forms_;
  std::vector<ExprRef> built_;
};

}  // namespace

Function parse_pattern(Lexer& lexer, const Functions& functions, const Token& head,
                       bool is_prelude) {
  return PatternParser(lexer, functions, is_prelude).run(head);
}

}  // namespace graphopt::rules
