#include "rules/language/expression_reader.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <utility>

#include "rules/language/evaluator.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Kind = Expr::Kind;

// They bound the recursion over an expression, and what nested functions expand to.
constexpr int kDeepestExpression = 400;
constexpr int kLargestExpression = 5000;

struct Operator {
  int level;
  std::string_view symbol;
  const char* name;
};

constexpr int kNotLevel = 2;
constexpr int kComparisonLevel = 3;
constexpr int kUnaryLevel = 8;
constexpr auto kOperators = std::to_array<Operator>({
    {0, "or", "or"},
    {1, "and", "and"},
    {3, "==", "aten.eq"},
    {3, "!=", "aten.ne"},
    {3, "<", "aten.lt"},
    {3, "<=", "aten.le"},
    {3, ">", "aten.gt"},
    {3, ">=", "aten.ge"},
    {4, "|", "aten.bitwise_or"},
    {5, "&", "aten.bitwise_and"},
    {6, "+", "aten.add"},
    {6, "-", "aten.sub"},
    {7, "*", "aten.mul"},
    {7, "/", "aten.div"},
    {7, "//", "aten.floor_divide"},
    {7, "%", "aten.remainder"},
    {7, "@", "aten.matmul"},
});

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::optional<Arg> named_constant(std::string_view name) {
  if (name == "None") return Arg();
  if (name == "True" || name == "False") return name == "True";
  if (name == "inf") return std::numeric_limits<double>::infinity();
  if (name == "nan") return std::numeric_limits<double>::quiet_NaN();
  if (name == "strided") return Tag{Tag::Kind::Layout, "strided"};
  if (is_one_of(name, {"contiguous_format", "preserve_format", "channels_last"})) {
    return Tag{Tag::Kind::MemoryFormat, std::string(name)};
  }
  if (const auto dtype = parse_dtype(name)) return *dtype;
  return std::nullopt;
}

// "std.rotary" is written std::rotary.
std::string spelled(std::string name) {
  const size_t dot = name.find('.');
  return dot == std::string::npos ? name : name.replace(dot, 1, "::");
}

bool holds_tensors(const Expr& expr) {
  const bool has_tensors = std::ranges::any_of(expr.operands, &Expr::is_tensor);
  if (expr.kind == Kind::Variable) return expr.is_tensor;
  if (expr.kind == Kind::Property || expr.kind == Kind::Logic) return false;
  if (expr.is_either(Expr::kIf)) return expr.operands[1]->is_tensor || expr.operands[2]->is_tensor;
  const auto is_none = [](const ExprRef& x) {
    return x->kind == Kind::Literal && x->literal.is_none();
  };
  if ((expr.calls("aten.eq") || expr.calls("aten.ne")) &&
      std::ranges::any_of(expr.operands, is_none))
    return false;
  return has_tensors || (expr.kind == Kind::Call && !is_arithmetic(expr.name));
}

}  // namespace

ExprRef ExpressionReader::make(const Token& at, Expr expr) const {
  // It lets a function take an optional dtype.
  const bool casts_to_none = expr.calls("aten.to") && expr.operands.size() == 2 &&
                             expr.operands[1]->kind == Kind::Literal &&
                             expr.operands[1]->literal.is_none();
  if (casts_to_none) return expr.operands[0];
  expr.location = lexer_.location(at);
  expr.is_tensor = holds_tensors(expr);
  expr.depth = expr.size = 1;
  for (const ExprRef& operand : expr.operands) {
    expr.depth = std::max(expr.depth, operand->depth + 1);
    if (expr.kind != Kind::Variable) expr.size += operand->size;
  }
  if (expr.depth > kDeepestExpression || expr.size > kLargestExpression) {
    lexer_.fail_at(at, "the expression is too large");
  }
  return std::make_shared<const Expr>(std::move(expr));
}

ExprRef ExpressionReader::literal(const Token& at, Arg value) const {
  return make(at, {.literal = std::move(value)});
}

ExprRef ExpressionReader::operation(const Token& at, const char* op,
                                    std::vector<ExprRef> operands) const {
  const Kind kind = std::string_view(op).starts_with("aten.") ? Kind::Call : Kind::Logic;
  return make(at, {kind, op, std::move(operands)});
}

ExprRef ExpressionReader::item(const Token& at, ExprRef list, int64_t index) const {
  const bool is_plain =
      list->kind == Kind::List && std::ranges::count(list->operands, Kind::Star, &Expr::kind) == 0;
  if (is_plain && index < std::ssize(list->operands)) return list->operands[index];
  return make(at, {Kind::Item, "", {std::move(list), literal(at, index)}});
}

ExprRef ExpressionReader::declare(const Token& name, Variable variable, ExprRef part) {
  Expr expr{.kind = Kind::Variable,
            .name = name.text,
            .slot = static_cast<int>(variables_.size()),
            .is_tensor = variable.kind == Variable::Kind::Tensor};
  if (part) expr.operands = {std::move(part)};
  variable.name = name.text;
  variables_.push_back(std::move(variable));
  ExprRef reference = make(name, std::move(expr));
  define(name, reference);
  return reference;
}

void ExpressionReader::declare_parameters(const Schema& schema) {
  for (const Parameter& parameter : schema.parameters) {
    Token name = lexer_.peek();
    name.text = parameter.name.empty() ? "_" : parameter.name;
    declare(name,
            {.kind = parameter.type == "Tensor" ? Variable::Kind::Tensor : Variable::Kind::Any});
  }
}

void ExpressionReader::define(const Token& name, ExprRef meaning) {
  if (name.text != "_" && !scope_.emplace(name.text, std::move(meaning)).second) {
    lexer_.fail_at(name, fmt::format("'{}' is defined twice", name.text));
  }
}

int ExpressionReader::temporary() {
  variables_.push_back({.kind = Variable::Kind::Any});
  return static_cast<int>(variables_.size()) - 1;
}

ExprRef ExpressionReader::lookup(const Token& name) const {
  if (const auto found = scope_.find(name.text); found != scope_.end()) return found->second;
  lexer_.fail_at(name, fmt::format("'{}' is not defined\n  help: a rule lists what it captures "
                                   "as its parameters",
                                   name.text));
}

bool ExpressionReader::continues_with(std::string_view text) const {
  return lexer_.at(text) && (open_brackets_ > 0 || !lexer_.peek().starts_line);
}

template <class Element>
void ExpressionReader::bracketed(std::string_view closer, const Element& element) {
  ++open_brackets_;
  lexer_.list_until(closer, element);
  --open_brackets_;
}

ExprRef ExpressionReader::expression() {
  ExprRef value = binary(0);
  if (!continues_with("if")) return value;
  const Lexer::Nesting nesting(lexer_);
  const Token token = lexer_.take();
  const ExprRef condition = binary(0);
  lexer_.expect("else");
  return make(token, {Kind::Either, Expr::kIf, {condition, value, expression()}});
}

ExprRef ExpressionReader::tuple() {
  const Token first = lexer_.peek();
  Expr list{Kind::List, "", {expression()}};
  while (lexer_.accept(",")) list.operands.push_back(expression());
  return list.operands.size() == 1 ? list.operands[0] : make(first, std::move(list));
}

ExprRef ExpressionReader::binary(int level) {
  if (level == kUnaryLevel) return unary();
  if (level == kNotLevel && lexer_.at("not")) {
    const Lexer::Nesting nesting(lexer_);
    const Token token = lexer_.take();
    return operation(token, "not", {binary(level)});
  }
  ExprRef left = binary(level + 1);
  for (int count = 0;; ++count) {
    const auto* found = std::ranges::find_if(kOperators, [&](const Operator& op) {
      return op.level == level && continues_with(op.symbol);
    });
    if (found == kOperators.end()) return left;
    const Token token = lexer_.take();
    if (level == kComparisonLevel && count > 0)
      lexer_.fail_at(token, "join comparisons with 'and'");
    left = operation(token, found->name, {left, binary(level + 1)});
  }
}

ExprRef ExpressionReader::unary() {
  const Lexer::Nesting nesting(lexer_);
  const Token token = lexer_.peek();
  if (lexer_.accept("~")) return operation(token, "aten.bitwise_not", {unary()});
  if (lexer_.accept("-")) {
    const ExprRef operand = unary();
    if (operand->literal.is<Sym>()) return literal(token, -operand->literal.as<Sym>());
    return operation(token, "aten.neg", {operand});
  }
  ExprRef base = postfix();
  if (!continues_with("**")) return base;
  const Token power = lexer_.take();
  return operation(power, "aten.pow", {base, unary()});
}

ExprRef ExpressionReader::postfix() {
  ExprRef expr = primary();
  for (;;) {
    if (continues_with(".")) {
      lexer_.take();
      expr = member(expr);
    } else if (continues_with("[")) {
      expr = subscript(lexer_.take(), expr);
    } else {
      return expr;
    }
  }
}

ExprRef ExpressionReader::primary() {
  const Token token = lexer_.peek();
  if (token.starts_line && open_brackets_ == 0) {
    lexer_.fail_at(token,
                   "the line before this ends too early\n  help: to continue a line, open a "
                   "bracket or end it with a backslash");
  }
  if (token.kind == Token::Kind::Name) return named();
  if (token.kind == Token::Kind::Integer) return literal(token, lexer_.take_integer());
  if (token.kind == Token::Kind::String) return literal(token, lexer_.take().text);
  if (token.kind == Token::Kind::Real) {
    double value = 0;
    const char* digits = token.text.data();
    if (std::from_chars(digits, digits + token.text.size(), value).ec != std::errc()) {
      lexer_.fail_at(token, "the number does not fit in a double");
    }
    return literal(lexer_.take(), value);
  }
  if (lexer_.accept("[")) return list(token, "]");
  if (!lexer_.accept("(")) lexer_.fail_expecting("an expression");
  const ExprRef tuple = list(token, ")");
  const bool only_groups = tuple->operands.size() == 1 && tuple->operands[0]->kind != Kind::Star;
  return only_groups ? tuple->operands[0] : tuple;
}

ExprRef ExpressionReader::list(const Token& at, std::string_view closer) {
  Expr list{Kind::List};
  bracketed(closer, [&] { list.operands.push_back(list_element()); });
  return make(at, std::move(list));
}

ExprRef ExpressionReader::list_element() {
  const Token token = lexer_.peek();
  if (lexer_.accept("...")) {
    return make(token, {Kind::Star, "", {declare({.text = "_"}, {.kind = Variable::Kind::List})}});
  }
  if (!lexer_.accept("*")) return expression();
  if (declares_sizes_ && lexer_.peek().kind == Token::Kind::Name &&
      !scope_.contains(lexer_.peek().text)) {
    return make(token, {Kind::Star, "", {declare(lexer_.take(), {.kind = Variable::Kind::List})}});
  }
  return make(token, {Kind::Star, "", {postfix()}});
}

ExprRef ExpressionReader::named() {
  const Token token = lexer_.take();
  if (scope_.contains(token.text) && !continues_with("(") && !lexer_.at("::")) return lookup(token);
  std::string name = token.text;
  while (continues_with(".") || continues_with("::")) {
    lexer_.take();
    name += "." + lexer_.take(Token::Kind::Name, "a name");
  }
  for (const std::string_view prefix :
       {"torch.ops.", "torch.nn.functional.", "torch.", "F.", "math."}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  if (continues_with("(")) return call(token, name, arguments({}));
  if (const auto constant = named_constant(name)) return literal(token, *constant);
  if (name == "_") return declare(token, {.kind = Variable::Kind::Any, .is_optional = true});
  if (declares_sizes_ && name == token.text)
    return declare(token, {.kind = Variable::Kind::Integer});
  return lookup(token);
}

ExprRef ExpressionReader::member(const ExprRef& object) {
  const Token token = lexer_.peek();
  const std::string name = lexer_.take(Token::Kind::Name, "an attribute or a method");
  const auto property = [&](const std::string& which) {
    return make(token, {Kind::Property, which, {object}});
  };
  if (!continues_with("(")) {
    if (is_one_of(name, {"dtype", "shape", "ndim", "nbytes", "is_parameter", "is_buffer",
                         "is_query", "is_key"}))
      return property(name);
    if (name == "T" || name == "mT") return call(token, name, {.operands = {object}});
    lexer_.fail_at(token, fmt::format("'{}' is not one of the attributes dtype, shape, ndim, "
                                      "nbytes, is_parameter, is_buffer, is_query, is_key, T and mT",
                                      name));
  }
  Expr given = arguments({object});
  if (!is_one_of(name, {"size", "stride", "dim", "numel", "is_contiguous", "is_floating_point"})) {
    return call(token, name, std::move(given));
  }
  const ExprRef whole = property(name == "size" ? "shape" : name == "dim" ? "ndim" : name);
  return given.operands.size() == 1 ? whole
                                    : make(token, {Kind::Item, "", {whole, given.operands[1]}});
}

// An index picks an item of a list, and each range slices a tensor.
ExprRef ExpressionReader::subscript(const Token& at, ExprRef object) {
  std::vector<std::array<ExprRef, 3>> ranges;
  std::optional<size_t> ellipsis;
  ExprRef index;
  const auto bound = [&] {
    const bool is_absent = lexer_.at(":") || lexer_.at("::") || lexer_.at(",") || lexer_.at("]");
    return is_absent ? nullptr : expression();
  };
  bracketed("]", [&] {
    if (!ellipsis && lexer_.accept("...")) {
      ellipsis = ranges.size();
      return;
    }
    auto& range = ranges.emplace_back();
    range[0] = bound();
    if (lexer_.accept(":")) {
      range[1] = bound();
      if (lexer_.accept(":")) range[2] = bound();
    } else if (lexer_.accept("::")) {
      range[2] = bound();
    } else {
      index = range[0];
    }
  });
  if (index && (ranges.size() > 1 || ellipsis)) {
    lexer_.fail_at(at, "only ranges can be combined in a subscript\n  help: use select");
  }
  if (index) return make(at, {Kind::Item, "", {std::move(object), index}});
  for (size_t i = 0; i < ranges.size(); ++i) {
    const auto& [start, end, step] = ranges[i];
    if (!start && !end && !step) continue;
    const auto dim =
        static_cast<int64_t>(i) - (ellipsis && i >= *ellipsis ? std::ssize(ranges) : 0);
    object = operation(at, "aten.slice",
                       {object, literal(at, dim), start ? start : literal(at, {}),
                        end ? end : literal(at, {}), step ? step : literal(at, 1)});
  }
  return object;
}

Expr ExpressionReader::arguments(std::vector<ExprRef> operands) {
  Expr call{.operands = std::move(operands)};
  lexer_.expect("(");
  bracketed(")", [&] {
    const Token token = lexer_.peek();
    if (lexer_.peek_second().text == "=" && token.kind != Token::Kind::Punctuation) {
      if (std::ranges::count(call.keywords, token.text) > 0) {
        lexer_.fail_at(token, fmt::format("'{}' is given twice", token.text));
      }
      call.keywords.push_back(lexer_.take().text);
      lexer_.take();
    } else if (!call.keywords.empty()) {
      lexer_.fail_at(token, "a positional argument follows a named one");
    }
    call.operands.push_back(list_element());
  });
  return call;
}

ExprRef ExpressionReader::call(const Token& at, const std::string& name, Expr call) {
  if (functions_.contains(name)) return expand(at, name, call);
  if (name.starts_with("std.")) {
    std::vector<std::string> known;
    for (const auto& [other, function] : functions_) {
      if (other.starts_with("std.")) known.push_back(other.substr(other.find('.') + 1));
    }
    lexer_.fail_at(at, fmt::format("there is no such standard pattern\n  help: std:: has {}",
                                   fmt::join(known, ", ")));
  }
  const bool is_property = is_one_of(name, {"len", "is_parameter", "is_buffer"});
  if (name == Expr::kUnless && call.operands.size() != 2)
    lexer_.fail_at(at, "unless takes two patterns");
  if (is_property || name == "either" || name == Expr::kUnless ||
      (is_prelude_ && name == Expr::kSpellings)) {
    if (call.operands.empty()) lexer_.fail_at(at, fmt::format("{} needs an argument", name));
    return make(at, {is_property ? Kind::Property : Kind::Either, name, call.operands});
  }
  call.is_in_prelude = is_prelude_;
  const auto dots = std::ranges::count(name, '.');
  call.kind = Kind::Call;
  call.name = dots == 0 ? "aten." + name : name;
  if (dots > 1) {
    call.overload = name.substr(name.rfind('.') + 1);
    call.name.resize(name.rfind('.'));
  }
  return op_call(at, std::move(call));
}

// Gives one spelling to calls that have several.
ExprRef ExpressionReader::op_call(const Token& at, Expr call) const {
  // Capture has made x.add_(y) functional, so it stands for the new x.
  if (call.name.starts_with("aten.") && call.name.ends_with('_') && !call.name.ends_with("__"))
    call.name.pop_back();
  if (is_one_of(call.name, {"aten.view", "aten._unsafe_view"})) call.name = "aten.reshape";
  if (call.name == "aten.split_with_sizes") call.name = "aten.split";
  std::vector<ExprRef>& operands = call.operands;
  const bool takes_sizes =
      is_one_of(call.name, {"aten.reshape", "aten.permute", "aten.expand", "aten.repeat"});
  if (takes_sizes && call.keywords.empty() && operands.size() >= 2 &&
      (operands.size() > 2 || operands[1]->kind == Kind::Star || operands[1]->literal.is<Sym>())) {
    operands = {operands[0], make(at, {Kind::List, "", {operands.begin() + 1, operands.end()}})};
  }
  if (is_one_of(call.name, {"aten.addmm", "aten.baddbmm"}) && operands.size() == 3 &&
      call.keywords.empty()) {
    const char* product = call.name == "aten.addmm" ? "aten.mm" : "aten.bmm";
    return operation(at, "aten.add",
                     {operation(at, product, {operands[1], operands[2]}), operands[0]});
  }
  return make(at, std::move(call));
}

ExprRef ExpressionReader::expand(const Token& at, const std::string& name, const Expr& call) {
  const Function& function = functions_.at(name);
  const std::vector<std::string>& parameters = function.parameters;
  const auto refuse = [&] {
    lexer_.fail_at(
        at, fmt::format("{} takes the arguments ({})", spelled(name), fmt::join(parameters, ", ")));
  };
  std::vector<ExprRef> arguments = function.defaults;
  for (size_t i = 0; i < call.operands.size(); ++i) {
    size_t position = i;
    if (i >= call.positional_count()) {
      const std::string& keyword = call.keywords[i - call.positional_count()];
      position = std::ranges::find(parameters, keyword) - parameters.begin();
      if (position < call.positional_count()) refuse();
    }
    if (position >= parameters.size()) refuse();
    arguments[position] = call.operands[i];
  }
  if (std::ranges::count(arguments, nullptr) > 0) refuse();
  // A pattern can ask for the dtype or the sizes only of a part that has a name.
  function.body->visit([&](const Expr& expr) {
    if (expr.kind != Kind::Property || expr.operands[0]->kind != Kind::Variable) return;
    const auto slot = static_cast<size_t>(expr.operands[0]->slot);
    if (slot < arguments.size() && arguments[slot]->is_tensor &&
        arguments[slot]->kind != Kind::Variable && expr.name != "len")
      arguments[slot] = declare({.text = "_"}, {}, arguments[slot]);
  });
  ExprRef body = substitute(at, name, *function.body, arguments);
  if (!function.is_pattern) return body;
  const auto marked = [](const ExprRef& output) {
    Expr copy = *output;
    copy.is_named_pattern = true;
    return std::make_shared<const Expr>(std::move(copy));
  };
  if (body->kind != Kind::List) return marked(body);
  Expr outputs = *body;
  std::ranges::transform(outputs.operands, outputs.operands.begin(), marked);
  return marked(std::make_shared<const Expr>(std::move(outputs)));
}

ExprRef ExpressionReader::substitute(const Token& at, const std::string& name, const Expr& body,
                                     std::vector<ExprRef>& arguments) {
  if (body.kind == Kind::Variable) {
    // Beyond the parameters are the body's own variables, of which each call needs new ones.
    const auto slot = static_cast<size_t>(body.slot);
    if (slot < arguments.size() && arguments[slot]) return arguments[slot];
    ExprRef own =
        body.operands.empty()
            ? declare({.text = "_"}, functions_.at(name).variables[slot])
            : declare({.text = "_"}, {}, substitute(at, name, *body.operands[0], arguments));
    // What a pattern captures keeps its name, though the rule cannot use that.
    if (body.operands.empty() && body.name != "_") {
      Expr named = *own;
      variables_.back().name = named.name = body.name;
      own = std::make_shared<const Expr>(std::move(named));
    }
    arguments.resize(std::max(arguments.size(), slot + 1));
    return arguments[slot] = std::move(own);
  }
  Expr copy = body;
  copy.written_in = spelled(name);
  for (ExprRef& operand : copy.operands) operand = substitute(at, name, *operand, arguments);
  if (is_prelude_ || !copy.is_in_prelude) return make(at, std::move(copy));

  // These two depend on how a rule calls the function. when(x, a, b) is `b` if `x` is None or
  // False.
  if (copy.operands.empty()) return make(at, std::move(copy));
  const bool is_literal = copy.operands[0]->kind == Kind::Literal;
  const Arg& first = copy.operands[0]->literal;
  if (copy.calls("aten.when"))
    return copy.operands[is_literal && (first.is_none() || first == Arg(false)) ? 2 : 1];
  if (!copy.calls("aten.reduction_number")) return make(at, std::move(copy));
  if (!is_literal) return copy.operands[0];
  const std::array<Arg, 3> reductions = {"none", "mean", "sum"};
  const auto* found = std::ranges::find(reductions, first);
  if (found == reductions.end() && first.is<std::string>())
    lexer_.fail_at(at, "a reduction is \"none\", \"mean\" or \"sum\"");
  return found == reductions.end() ? copy.operands[0] : literal(at, found - reductions.begin());
}

TypeSyntax ExpressionReader::type(bool is_pattern) {
  TypeSyntax type;
  if (!lexer_.at("[")) {
    const Token token = lexer_.peek();
    const auto dtype = parse_dtype(lexer_.take(Token::Kind::Name, "a type, such as f32[b, d]"));
    type.dtype = dtype && !scope_.contains(token.text) ? literal(token, *dtype) : lookup(token);
    if (type.dtype->is_tensor) {
      const ExprRef tensor = type.dtype;
      type.dtype = make(token, {Kind::Property, "dtype", {tensor}});
      if (!lexer_.accept("."))
        return {type.dtype, make(token, {Kind::Property, "shape", {tensor}})};
      lexer_.expect("dtype");
    }
    if (!continues_with("[")) return type;
  }
  declares_sizes_ = is_pattern;
  type.sizes = list(lexer_.take(), "]");
  if (continues_with("{")) type.strides = list(lexer_.take(), "}");
  declares_sizes_ = false;
  return type;
}

}  // namespace graphopt::rules
