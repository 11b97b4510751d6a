// Reads what rule files and target files have in common: the version, `def`, `pattern` and `op`.
#include <algorithm>
#include <utility>

#include "embedded_rules.h"
#include "rules/language/blocks.h"
#include "rules/language/declared_ops.h"
#include "rules/language/native_parser.h"
#include "rules/language/op_formula.h"
#include "rules/language/prelude.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr int64_t kLanguageVersion = 1;
constexpr const char* kPreludeName = "<prelude>";

class FileParser {
 public:
  FileParser(std::string_view text, const std::string& file, OpTable& ops, Functions& functions)
      : lexer_(text, file), ops_(ops), functions_(functions), is_prelude_(file == kPreludeName) {}

  void run(const BlockReader& read_block) {
    if (lexer_.accept("version")) version();
    for (end_line(lexer_); !lexer_.at_end(); end_line(lexer_)) {
      if (lexer_.at("op")) {
        op();
      } else if (lexer_.accept("def")) {
        function();
      } else if (lexer_.at("pattern")) {
        pattern();
      } else {
        read_block(lexer_, functions_);
      }
    }
  }

 private:
  void version() {
    const Token token = lexer_.peek();
    const int64_t version = lexer_.take_integer();
    if (version < 1) lexer_.fail_at(token, "the first version is 1");
    if (version > kLanguageVersion) {
      fail<UnsupportedError>(
          "{}: the file has version {}, and this graphopt reads up to {}\n  help: upgrade graphopt",
          lexer_.location(token), version, kLanguageVersion);
    }
  }

  void function() {
    const Token name = take_name(lexer_, "the function's name");
    ExpressionReader reader(lexer_, functions_, is_prelude_);
    Function function = parse_parameters(lexer_, reader);
    lexer_.accept("return");
    function.body = reader.expression();
    function.variables = reader.variables();
    functions_[name.text] = std::move(function);
  }

  void pattern() {
    const Token head = lexer_.take();
    std::string name = take_name(lexer_, "the pattern's name").text;
    if (lexer_.accept("::")) name += "." + take_name(lexer_, "the pattern's name").text;
    if (name.starts_with("std.") && !is_prelude_)
      lexer_.fail_at(head, "std:: is for graphopt's own patterns");
    functions_[name] = parse_pattern(lexer_, functions_, head, is_prelude_);
  }

  // The tokens up to a colon or the end of the line, spaced as PyTorch spaces a schema.
  std::string schema_text() {
    std::string text;
    for (int depth = 0;
         !lexer_.at_end() && (depth > 0 || !(lexer_.at(":") || lexer_.peek().starts_line));) {
      depth += static_cast<int>(lexer_.at("(")) - static_cast<int>(lexer_.at(")"));
      const Token token = lexer_.take();
      const bool follows_type =
          !text.empty() && std::string_view("(.:=[ -").find(text.back()) == std::string_view::npos;
      if (token.text == "->" || (token.kind == Token::Kind::Name && follows_type)) text += ' ';
      text += token.kind == Token::Kind::String ? quote(token.text) : token.text;
      if (token.text == "," || token.text == "->") text += ' ';
    }
    return text;
  }

  void op() {
    const Token head = lexer_.take();
    const std::string text = schema_text();
    Op op = in_context([&] { return lexer_.location(head); },
                       [&] { return declare_op(ops_, Schema::parse(text)); });
    std::vector<ShapeCase> cases;
    std::optional<OpFormula> formula;
    const bool has_lines = lexer_.accept(":");
    for (end_line(lexer_); has_lines && is_inside(lexer_, head); end_line(lexer_)) {
      const Token keyword = lexer_.peek();
      if (at_assignment(lexer_) || at_keyword("return")) {
        if (formula) lexer_.fail_at(keyword, "an op has one formula, which ends with its 'return'");
        formula = parse_op_formula(lexer_, functions_, head, op.schema);
      } else if (at_keyword("pure")) {
        lexer_.take();
        op.traits.random = op.traits.stateful = false;
      } else if (at_keyword("in_place")) {
        lexer_.take();
        const std::string name = lexer_.take_qualified_name();
        in_context([&] { return lexer_.location(keyword); },
                   [&] { pair_with_writer(op, ops_.get(name)); });
      } else if (at_keyword("results") || at_keyword("backward")) {
        op.derive = to_derivative(parse_op_backward(lexer_, functions_, head, op.schema));
      } else if (at_keyword("kernel")) {
        kernel(op);
      } else {
        cases.push_back(shape_case(op.schema));
      }
    }
    if (!cases.empty()) add_shape_cases(op, std::move(cases));
    if (formula) {
      in_context([&] { return lexer_.location(head); },
                 [&] { define_by_formula(op, *std::move(formula), ops_); });
    }
    ops_.add(std::move(op));
  }

  // A parameter may have a keyword's name, and is then followed by its type.
  [[nodiscard]] bool at_keyword(std::string_view word) const {
    return lexer_.at(word) && lexer_.peek_second().text != ":";
  }

  void kernel(Op& op) {
    if (lexer_.peek_second().text != "registered") {
      op.kernels.push_back(
          std::make_shared<const NativeOp>(parse_kernel(lexer_, functions_, ops_, op)));
      return;
    }
    lexer_.take();
    lexer_.take();
    op.is_registered = true;
  }

  ShapeCase shape_case(const Schema& schema) {
    const Token first = lexer_.peek();
    ExpressionReader reader(lexer_, functions_);
    reader.declare_parameters(schema);
    ShapeCase shapes;
    lexer_.list_until("->", [&] {
      const Token name = take_name(lexer_, "a parameter, or '->'");
      const auto index = schema.find(name.text);
      if (!index || schema.parameters[*index].type != "Tensor" ||
          schema.parameters[*index].is_list) {
        lexer_.fail_at(name, fmt::format("the op has no tensor named '{}'", name.text));
      }
      lexer_.expect(":");
      shapes.operands.push_back({static_cast<int>(*index), reader.type(true)});
    });
    for (bool more = true; more; more = lexer_.accept(",")) {
      const Token token = lexer_.peek();
      if (!shapes.results.emplace_back(reader.type(false)).sizes) {
        lexer_.fail_at(token, "a result needs its sizes");
      }
    }
    if (shapes.results.size() != schema.results.size() &&
        std::ranges::none_of(schema.results, &Parameter::is_list)) {
      lexer_.fail_at(first, fmt::format("the op has {} results, but this gives {} types",
                                        schema.results.size(), shapes.results.size()));
    }
    while (lexer_.accept("where")) shapes.conditions.push_back(reader.expression());
    shapes.variables = reader.variables();
    return shapes;
  }

  Lexer lexer_;
  OpTable& ops_;
  Functions& functions_;
  bool is_prelude_;
};

}  // namespace

Function parse_parameters(Lexer& lexer, ExpressionReader& reader) {
  Function function;
  lexer.expect("(");
  lexer.list_until(")", [&] {
    const Token parameter = take_name(lexer, "a parameter");
    function.parameters.push_back(reader.declare(parameter, {})->name);
    ExprRef& fallback = function.defaults.emplace_back();
    if (!lexer.accept("=")) return;
    const Token first = lexer.peek();
    fallback = reader.expression();
    fallback->visit([&](const Expr& expr) {
      if (expr.kind == Expr::Kind::Variable) lexer.fail_at(first, "a default must be a constant");
    });
  });
  lexer.expect(":");
  return function;
}

void parse_blocks(std::string_view text, const std::string& file, OpTable& ops,
                  const BlockReader& read_block) {
  static const Functions prelude = [&] {
    Functions parsed;
    FileParser(kPrelude, kPreludeName, ops, parsed).run(read_block);
    ExprRef& linear = parsed.at("linear").body;
    Expr addition = *linear;
    addition.adds_bias = true;
    linear = std::make_shared<const Expr>(std::move(addition));
    FileParser(kStandardPatterns, kPreludeName, ops, parsed).run(read_block);
    std::erase_if(parsed, [](const auto& entry) { return entry.first.starts_with('_'); });
    return parsed;
  }();
  Functions functions = prelude;
  FileParser(text, file, ops, functions).run(read_block);
}

}  // namespace graphopt::rules
