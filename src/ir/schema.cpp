// Reads PyTorch's schema strings, and binds arguments to them.
#include <algorithm>

#include "graphopt/op.h"
#include "ir/expression_parser.h"
#include "support/format.h"

namespace graphopt {
namespace {

Arg parse_default(Lexer& lexer) {
  static const std::map<std::string, Arg> names = {
      {"None", {}},
      {"True", true},
      {"False", false},
      {"Mean", 1},
      {"long", DType::I64},
      {"float", DType::F32},
      {"strided", Tag{Tag::Kind::Layout, "strided"}},
      {"contiguous_format", Tag{Tag::Kind::MemoryFormat, "contiguous_format"}},
  };
  const Lexer::Nesting nesting(lexer);
  if (lexer.peek().kind == Token::Kind::String) return lexer.take().text;
  if (names.contains(lexer.peek().text)) return names.at(lexer.take().text);
  if (lexer.accept("[")) {
    Arg::List elements;
    lexer.list_until("]", [&] { elements.push_back(parse_default(lexer)); });
    return elements;
  }
  const Expression number = parse_expression(lexer, {});
  if (const Sym* integer = std::get_if<Sym>(&number)) return *integer;
  if (const Real* real = std::get_if<Real>(&number)) return *real;
  lexer.fail_expecting("a default value");
}

Parameter parse_parameter(Lexer& lexer) {
  Parameter parameter{.type = lexer.take_qualified_name()};
  for (;;) {
    if (lexer.accept("?")) {
      parameter.is_optional = true;
    } else if (lexer.accept("[")) {
      parameter.is_list = true;
      if (!lexer.at("]")) parameter.list_size = static_cast<int>(lexer.take_integer() & 0xff);
      lexer.expect("]");
    } else if (lexer.accept("(")) {
      parameter.is_aliased = true;
      while (!lexer.accept(")")) {
        if (lexer.at_end()) lexer.fail_expecting("')'");
        if (lexer.take().text == "!") parameter.is_written = true;
      }
    } else if (lexer.accept("!")) {
      parameter.is_aliased = parameter.is_written = true;
    } else {
      break;
    }
  }
  if (lexer.peek().kind == Token::Kind::Name) parameter.name = lexer.take().text;
  if (lexer.accept("=")) parameter.default_value = parse_default(lexer);
  return parameter;
}

// Nothing if `arg` cannot be passed as one `type`.
std::optional<Arg> convert_element(const Parameter& parameter, Arg arg) {
  const std::string& type = parameter.type;
  const auto if_ = [&](bool fits) { return fits ? std::optional(std::move(arg)) : std::nullopt; };
  const bool is_scalar = arg.is_number() || arg.is<std::complex<double>>();
  if (arg.is_none()) return if_(parameter.is_optional);
  if (type == "Tensor") return if_(arg.is<Value*>() || is_scalar);
  if (type == "Scalar" || type == "number" || type == "complex") return if_(is_scalar);
  if (type == "float" || type == "SymFloat") {
    return arg.is_number() ? std::optional<Arg>(arg.to_real()) : std::nullopt;
  }
  if (type == "bool" || type == "SymBool") {
    return arg.is_number(0) || arg.is_number(1) ? std::optional<Arg>(arg.is_number(1))
                                                : std::nullopt;
  }
  if (type == "int" || type == "SymInt") {
    if (arg.is<bool>()) return Arg(arg.as<bool>() ? 1 : 0);
    // Schemas that libtorch prints spell its enumerations as int.
    return if_(arg.is<Sym>() || arg.is<DType>() || arg.is<Tag>());
  }
  if (type == "str") return if_(arg.is<std::string>());
  if (type == "Graph") return if_(arg.is<Subgraph>());
  if (type == "ScalarType") return if_(arg.is<DType>() || arg.is<Sym>());
  return if_(!arg.is<Value*>());
}

Arg convert(const Parameter& parameter, const Arg& arg) {
  const auto element = [&](const Arg& given) {
    auto converted = convert_element(parameter, given);
    if (!converted) {
      fail("'{}' must be {}{}, but is {}", parameter.name, parameter.type,
           parameter.is_list ? "[]" : "", arg);
    }
    return *std::move(converted);
  };
  if (!parameter.is_list || arg.is_none()) return element(arg);
  if (!arg.is<Arg::List>()) return Arg::List(std::max(parameter.list_size, 1), element(arg));
  Arg::List elements = arg.as<Arg::List>();
  for (Arg& given : elements) given = element(given);
  return elements;
}

}  // namespace

Schema Schema::parse(std::string_view text) {
  Lexer lexer(text);
  Schema schema{.text = std::string(text), .name = canonical_op_name(lexer.take_qualified_name())};
  lexer.expect("(");
  bool is_keyword_only = false;
  lexer.list_until(")", [&] {
    if (lexer.accept("*")) {
      is_keyword_only = true;
      return;
    }
    schema.parameters.push_back(parse_parameter(lexer));
    schema.parameters.back().is_keyword_only = is_keyword_only;
  });
  lexer.expect("->");
  const auto result = [&] { schema.results.push_back(parse_parameter(lexer)); };
  if (lexer.accept("(")) {
    lexer.list_until(")", result);
  } else {
    result();
  }
  if (!lexer.at_end()) lexer.fail_expecting("the end of the schema");
  for (Parameter& parameter : schema.parameters) {
    if (parameter.default_value)
      parameter.default_value = convert(parameter, *parameter.default_value);
  }
  return schema;
}

std::optional<size_t> Schema::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? std::nullopt : std::optional(found - parameters.begin());
}

std::vector<Arg> Schema::bind(std::vector<Arg> positional, Keywords keywords) const {
  if (positional.size() > parameters.size()) {
    fail("{} takes {} arguments, but is given {}", name, parameters.size(), positional.size());
  }
  for (const auto& [keyword, arg] : keywords) {
    const auto index = find(keyword);
    if (!index) fail("{} has no parameter '{}'", name, keyword);
    if (*index < positional.size()) fail("{} is given '{}' twice", name, keyword);
  }
  std::vector<Arg> args;
  args.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    const auto keyword = std::ranges::find(keywords, parameter.name, &Keywords::value_type::first);
    if (args.size() < positional.size()) {
      args.push_back(convert(parameter, positional[args.size()]));
    } else if (keyword != keywords.end()) {
      args.push_back(convert(parameter, keyword->second));
    } else if (parameter.default_value) {
      args.push_back(*parameter.default_value);
    } else {
      fail("{} is not given its argument '{}'", name, parameter.name);
    }
  }
  return args;
}

}  // namespace graphopt
