#include "frontend/torch/sympy.h"

#include <charconv>
#include <limits>
#include <map>

#include "support/format.h"

namespace graphopt::readers {
namespace {

const std::map<std::string, std::string_view>& functions() {
  static const std::map<std::string, std::string_view> names = {{"Add", "add"},
                                                                {"Mul", "mul"},
                                                                {"Pow", "pow"},
                                                                {"PowByNatural", "pow"},
                                                                {"FloatPow", "pow"},
                                                                {"FloorDiv", "floordiv"},
                                                                {"CleanDiv", "floordiv"},
                                                                {"Mod", "mod"},
                                                                {"PythonMod", "mod"},
                                                                {"IntTrueDiv", "truediv"},
                                                                {"FloatTrueDiv", "truediv"},
                                                                {"Rational", "truediv"},
                                                                {"Min", "min"},
                                                                {"Max", "max"},
                                                                {"Abs", "abs"},
                                                                {"ToFloat", "float"},
                                                                {"Integer", "int"},
                                                                {"Identity", "int"},
                                                                {"TruncToInt", "trunc"},
                                                                {"FloorToInt", "floor"},
                                                                {"floor", "floor"},
                                                                {"CeilToInt", "ceil"},
                                                                {"ceiling", "ceil"},
                                                                {"RoundToInt", "round"},
                                                                {"OpaqueUnaryFn_sqrt", "sqrt"},
                                                                {"Equality", "eq"},
                                                                {"Unequality", "ne"},
                                                                {"StrictLessThan", "lt"},
                                                                {"LessThan", "le"},
                                                                {"StrictGreaterThan", "gt"},
                                                                {"GreaterThan", "ge"},
                                                                {"And", "and"},
                                                                {"Or", "or"},
                                                                {"Not", "not"}};
  return names;
}

class Parser {
 public:
  Parser(const std::string& text, const std::function<Sym(const std::string&)>& symbol)
      : lexer_(text), symbol_(symbol) {}

  Number expression() {
    const Lexer::Nesting nesting(lexer_);
    if (lexer_.peek().kind != Token::Kind::Name) return Sym(lexer_.take_integer());
    const std::string name = lexer_.take().text;
    if (name == "true" || name == "false") return constant_truth(name == "true");
    if (name == "oo") return Real(std::numeric_limits<double>::infinity());
    if (!lexer_.accept("(")) return symbol_(name);
    if (name == "Symbol") return symbol_(first_string());
    if (name == "Float") return real(first_string());
    std::vector<Number> operands;
    lexer_.list_until(")", [&] { operands.push_back(expression()); });
    const auto found = functions().find(name);
    const auto result =
        found != functions().end() ? compute(found->second, operands) : std::nullopt;
    if (!result) fail<UnsupportedError>("a size is computed with {}", name);
    return *result;
  }

 private:
  // The assumptions and the precision that follow it do not matter here.
  std::string first_string() {
    const std::string text = lexer_.take(Token::Kind::String, "a string");
    while (!lexer_.accept(")")) {
      if (lexer_.take().kind == Token::Kind::End) lexer_.fail_expecting("')'");
    }
    return text;
  }

  static Real real(const std::string& text) {
    double value = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), value).ec != std::errc())
      fail("'{}' is not a number", text);
    return value;
  }

  Lexer lexer_;
  const std::function<Sym(const std::string&)>& symbol_;
};

}  // namespace

Number parse_sympy(const std::string& text, const std::function<Sym(const std::string&)>& symbol) {
  return Parser(text, symbol).expression();
}

}  // namespace graphopt::readers
