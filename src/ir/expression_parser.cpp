#include "ir/expression_parser.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>

#include "support/format.h"

namespace graphopt {
namespace {

class Parser {
 public:
  Parser(Lexer& lexer, const SymbolScope& scope) : lexer_(lexer), scope_(scope) {}

  Expression disjunction() {
    Expression left = conjunction();
    while (lexer_.accept("or")) left = as<Condition>(left) || as<Condition>(conjunction());
    return left;
  }

  template <class T>
  T as(const Expression& value) const {
    if (const T* exact = std::get_if<T>(&value)) return *exact;
    if constexpr (std::is_same_v<T, Real>) return Real(as<Sym>(value));
    lexer_.fail_at(
        start_, std::is_same_v<T, Sym> ? "expected an integer expression" : "expected a condition");
  }

 private:
  // Unlike Python, this syntax does not let a condition stand for a number.
  [[nodiscard]] Expression apply(std::string_view operation,
                                 const std::vector<Expression>& operands) const {
    for (const Expression& operand : operands) {
      if (std::holds_alternative<Condition>(operand))
        lexer_.fail_at(start_, "expected an integer expression");
    }
    std::optional<Expression> result = compute(operation, operands);
    // All that `compute` declines here is to round an infinity or a NaN.
    if (!result) fail("{} does not fit in an integer", as<Real>(operands.front()));
    return *std::move(result);
  }

  Expression conjunction() {
    Expression left = comparison();
    while (lexer_.accept("and")) left = as<Condition>(left) && as<Condition>(comparison());
    return left;
  }

  Expression comparison() {
    const Lexer::Nesting nesting(lexer_);
    if (lexer_.accept("not")) return !as<Condition>(comparison());
    Expression left = sum();
    if (lexer_.accept("==")) return equal(as<Sym>(left), as<Sym>(sum()));
    if (lexer_.accept("!=")) return not_equal(as<Sym>(left), as<Sym>(sum()));
    if (lexer_.accept("<")) return less(as<Sym>(left), as<Sym>(sum()));
    if (lexer_.accept("<=")) return less_equal(as<Sym>(left), as<Sym>(sum()));
    if (lexer_.accept(">")) return less(as<Sym>(sum()), as<Sym>(left));
    if (lexer_.accept(">=")) return less_equal(as<Sym>(sum()), as<Sym>(left));
    return left;
  }

  Expression sum() {
    Expression left = term();
    while (lexer_.at("+") || lexer_.at("-")) {
      const bool adds = lexer_.take().text == "+";
      left = apply(adds ? "add" : "sub", {left, term()});
    }
    return left;
  }

  Expression term() {
    Expression left = unary();
    // A '%' that starts a line starts the text IR's next value.
    while (!lexer_.peek().starts_line) {
      if (lexer_.accept("*")) {
        left = apply("mul", {left, unary()});
      } else if (lexer_.accept("/")) {
        left = apply("truediv", {left, unary()});
      } else if (lexer_.accept("//")) {
        left = apply("floordiv", {as<Sym>(left), as<Sym>(unary())});
      } else if (lexer_.accept("%")) {
        left = apply("mod", {as<Sym>(left), as<Sym>(unary())});
      } else {
        break;
      }
    }
    return left;
  }

  Expression unary() {
    const Lexer::Nesting nesting(lexer_);
    if (!lexer_.at("-")) return power();
    // The magnitude of the lowest integer is no integer.
    if (lexer_.peek_second().text == "9223372036854775808") return Sym(lexer_.take_integer());
    lexer_.take();
    return apply("neg", {unary()});
  }

  Expression power() {
    Expression base = primary();
    if (!lexer_.accept("**")) return base;
    const Expression exponent = unary();
    Expression result = apply("pow", {base, exponent});
    if (std::holds_alternative<Sym>(base) && std::holds_alternative<Sym>(exponent) &&
        !std::holds_alternative<Sym>(result)) {
      fail<UnsupportedError>("{}: an integer's exponent must be a constant from 0 to {}",
                             lexer_.location(start_), kHighestPower);
    }
    return result;
  }

  Expression primary() {
    if (lexer_.peek().kind == Token::Kind::Integer) return Sym(lexer_.take_integer());
    if (lexer_.peek().kind == Token::Kind::Real) return real_literal();
    if (lexer_.accept("(")) {
      Expression inner = disjunction();
      lexer_.expect(")");
      return inner;
    }
    const Token token = lexer_.peek();
    const std::string name = lexer_.take(Token::Kind::Name, "a number or a symbol");
    if (lexer_.accept("(")) return call(token);
    if (const auto found = scope_.find(name); found != scope_.end()) return found->second;
    if (name == "inf") return Real(std::numeric_limits<double>::infinity());
    if (name == "nan") return Real(std::numeric_limits<double>::quiet_NaN());
    if (name == "True") return constant_truth(true);
    if (name == "False") return constant_truth(false);
    lexer_.fail_at(token, fmt::format("'{}' is not a declared symbol", name));
  }

  Real real_literal() {
    const Token token = lexer_.take();
    double value = 0;
    const char* digits = token.text.data();
    if (std::from_chars(digits, digits + token.text.size(), value).ec != std::errc()) {
      lexer_.fail_at(token, "the number does not fit in a double");
    }
    return value;
  }

  Expression call(const Token& function) {
    constexpr std::array kUnary = {"float", "sqrt", "floor", "ceil", "trunc", "round"};
    std::vector<Expression> operands;
    lexer_.list_until(")", [&] { operands.push_back(disjunction()); });
    const std::string& name = function.text;
    const bool is_extremum = (name == "min" || name == "max") && !operands.empty();
    if (is_extremum || (operands.size() == 1 && std::ranges::count(kUnary, name) > 0))
      return apply(name, operands);
    lexer_.fail_at(function,
                   fmt::format("there is no function '{}' of {} operands", name, operands.size()));
  }

  Lexer& lexer_;
  const SymbolScope& scope_;
  Token start_ = lexer_.peek();
};

template <class T>
T parse_as(Lexer& lexer, const SymbolScope& scope) {
  Parser parser(lexer, scope);
  return parser.as<T>(parser.disjunction());
}

}  // namespace

Expression parse_expression(Lexer& lexer, const SymbolScope& scope) {
  return Parser(lexer, scope).disjunction();
}
Sym parse_sym(Lexer& lexer, const SymbolScope& scope) { return parse_as<Sym>(lexer, scope); }
Real parse_real(Lexer& lexer, const SymbolScope& scope) { return parse_as<Real>(lexer, scope); }
Condition parse_condition(Lexer& lexer, const SymbolScope& scope) {
  return parse_as<Condition>(lexer, scope);
}

TensorType parse_type(Lexer& lexer, const SymbolScope& scope) {
  const Token first = lexer.peek();
  const auto dtype = parse_dtype(first.text);
  if (!dtype) lexer.fail_expecting("a dtype");
  lexer.take();
  const auto list = [&](std::string_view closer) {
    Shape values;
    lexer.list_until(closer, [&] { values.push_back(parse_sym(lexer, scope)); });
    return values;
  };
  lexer.expect("[");
  TensorType type = contiguous_type(*dtype, list("]"));
  if (lexer.accept("{")) type.strides = list("}");
  if (lexer.accept("+")) {
    lexer.expect("(");
    type.offset = parse_sym(lexer, scope);
    lexer.expect(")");
  }
  if (lexer.accept("@")) type.device = lexer.take(Token::Kind::String, "a device");
  in_context([&] { return lexer.location(first); }, [&] { check_type(type); });
  return type;
}

Sym declare_symbol(SymbolScope& scope, const std::string& name, Interval bounds, int64_t example) {
  if (!is_name(name)) fail("'{}' is not a valid name for a symbol", name);
  if (example < bounds.min || example > bounds.max) {
    fail("the example {} of symbol '{}' is outside its range", example, name);
  }
  const auto [entry, is_new] = scope.emplace(name, Sym::symbol(name, bounds, example));
  if (!is_new) fail("symbol '{}' is declared twice", name);
  return entry->second;
}

void check_type(const TensorType& type) {
  if (type.rank() > kHighestRank) {
    fail("a tensor has at most {} dims, not {}", kHighestRank, type.rank());
  }
  if (type.strides.size() != type.sizes.size()) {
    fail("the type has {} sizes but {} strides", type.sizes.size(), type.strides.size());
  }
  Sym span = type.offset;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.sizes[dim].example() < 0 || type.strides[dim].example() < 0) {
      fail("{} has a negative size or stride", type);
    }
    span = span + Sym(type.sizes[dim].example()) * type.strides[dim].example();
  }
  if (type.offset.example() < 0) fail("{} has a negative offset", type);
  static_cast<void>((type.bytes() + span * byte_size(type.dtype)).example());  // throws on overflow
}

}  // namespace graphopt
