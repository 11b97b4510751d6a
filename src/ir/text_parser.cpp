#include <algorithm>
#include <unordered_map>

#include "graphopt/builder.h"
#include "graphopt/json.h"
#include "graphopt/text.h"
#include "ir/expression_parser.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

class Parser {
 public:
  Parser(Lexer& lexer, Graph& graph) : lexer_(lexer), graph_(graph) {}

  // A subgraph ends with a brace.
  void run(bool is_subgraph) {
    while (is_subgraph ? !lexer_.accept("}") : !lexer_.at_end()) {
      statement_ = lexer_.peek();
      if (!parse_declaration() && !parse_boundary()) parse_node();
    }
  }

 private:
  // Gives the errors of `action`, which reads no token, the statement's location.
  template <class Action>
  decltype(auto) here(const Action& action) {
    return in_context([&] { return lexer_.location(statement_); }, action);
  }

  bool accept_on_line(std::string_view word) {
    return !lexer_.peek().starts_line && lexer_.accept(word);
  }
  std::string string() { return lexer_.take(Token::Kind::String, "a string"); }

  std::string value_name() {
    lexer_.expect("%");
    return lexer_.take(Token::Kind::Name, "a value's name");
  }

  Value* reference() {
    const Token token = lexer_.peek();
    const std::string name = value_name();
    const auto found = values_.find(name);
    if (found == values_.end()) lexer_.fail_at(token, fmt::format("%{} is not defined", name));
    return found->second;
  }

  int input_reference() {
    const Token token = lexer_.peek();
    const Value* value = reference();
    if (value->kind() != Value::Kind::Input) lexer_.fail_at(token, "expected an input");
    return value->index();
  }

  int module_reference() {
    const Token token = lexer_.peek();
    const int64_t index = lexer_.take_integer();
    if (index < 0 || index >= std::ssize(graph_.modules)) lexer_.fail_at(token, "no such module");
    return static_cast<int>(index);
  }

  void define(Value* value) {
    if (!values_.emplace(value->name(), value).second) {
      lexer_.fail_at(statement_, fmt::format("%{} is defined twice", value->name()));
    }
  }

  std::optional<TorchTags> parse_tags() {
    if (!accept_on_line("tags")) return std::nullopt;
    TorchTags tags;
    lexer_.expect("[");
    lexer_.list_until("]", [&] { tags.insert(string()); });
    return tags;
  }

  bool parse_declaration() {
    if (lexer_.accept("symbol")) {
      const std::string name = lexer_.take(Token::Kind::Name, "a symbol's name");
      lexer_.expect("=");
      const int64_t example = lexer_.take_integer();
      Interval bounds;
      if (accept_on_line("min")) bounds.min = lexer_.take_integer();
      if (accept_on_line("max")) bounds.max = lexer_.take_integer();
      graph_.symbols.push_back(here([&] { return declare_symbol(scope_, name, bounds, example); }));
    } else if (lexer_.accept("guard")) {
      const Condition condition = parse_condition(lexer_, scope_);
      const std::string reason = accept_on_line("because") ? string() : "the graph has a guard";
      here([&] { graph_.require(condition, reason); });
    } else if (lexer_.accept("op")) {
      const std::string schema = string();
      const std::optional<TorchTags> tags = parse_tags();
      here([&] { graph_.ops().declare(Schema::parse(schema), tags); });
    } else if (lexer_.accept("keep")) {
      graph_.keep.push_back(string());
    } else if (lexer_.accept("default_dtype")) {
      const std::string name = lexer_.take(Token::Kind::Name, "a dtype");
      graph_.default_dtype = here([&] { return parse_default_dtype(name); });
    } else if (lexer_.accept("opset")) {
      graph_.opset = string();
    } else if (lexer_.accept("weights")) {
      graph_.weights_id = string();
    } else if (lexer_.accept("metadata")) {
      graph_.metadata = string();
    } else if (lexer_.accept("module")) {
      lexer_.expect(std::to_string(graph_.modules.size()));
      Module module{.path = string(), .class_name = string()};
      if (accept_on_line("in")) module.parent = module_reference();
      module.has_hooks = accept_on_line("hooks");
      module.is_partial = accept_on_line("partial");
      if (accept_on_line("attributes")) module.attributes = parse_named_values();
      graph_.modules.push_back(std::move(module));
    } else if (lexer_.accept("arguments")) {
      const int module = module_reference();
      graph_.modules[module].arguments = parse_named_values();
    } else if (lexer_.at("forward") || lexer_.at("backward")) {
      phase_ = lexer_.take().text == "forward" ? Phase::Forward : Phase::Backward;
      graph_.has_backward = graph_.has_backward || phase_ == Phase::Backward;
      lexer_.expect(":");
    } else {
      return false;
    }
    return true;
  }

  // What enters and what leaves the graph.
  bool parse_boundary() {
    if (lexer_.at("argument") || lexer_.at("parameter") || lexer_.at("buffer")) {
      parse_input();
    } else if (lexer_.at("constant") || lexer_.at("tangent")) {
      const bool is_constant = lexer_.take().text == "constant";
      const std::string name = value_name();
      lexer_.expect(":");
      const TensorType type = parse_type(lexer_, scope_);
      lexer_.expect(is_constant ? "=" : "of");
      if (is_constant) {
        const std::string data = string();
        define(here([&] { return graph_.add_constant(name, type, decode_base64(data)); }));
      } else {
        define(graph_.add_tangent(name, type, static_cast<int>(lexer_.take_integer())));
      }
    } else if (lexer_.accept("output")) {
      Exit exit{.value = reference()};
      if (accept_on_line("aliases")) exit.input = input_reference();
      graph_.add_exit(exit);
    } else if (lexer_.at("gradient") || lexer_.at("mutate")) {
      const bool is_gradient = lexer_.take().text == "gradient";
      const int input = input_reference();
      lexer_.expect("=");
      graph_.add_exit({is_gradient ? Exit::Kind::Gradient : Exit::Kind::Mutation,
                       is_gradient ? Phase::Backward : phase_, reference(), input});
    } else {
      return false;
    }
    return true;
  }

  void parse_input() {
    Input input{.role = parse_role(lexer_.take().text)};
    const std::string name = value_name();
    lexer_.expect(":");
    TensorType type{.dtype = DType::I64};
    if (lexer_.accept("int")) {
      lexer_.expect("(");
      input.integer = parse_sym(lexer_, scope_);
      lexer_.expect(")");
    } else {
      type = parse_type(lexer_, scope_);
    }
    if (accept_on_line("label")) input.label = string();
    if (accept_on_line("aliases")) input.aliases = input_reference();
    define(graph_.add_input(name, std::move(type), std::move(input)));
  }

  Keywords parse_named_values() {
    Keywords values;
    lexer_.expect("(");
    lexer_.list_until(")", [&] {
      std::string name = string();
      lexer_.expect("=");
      values.emplace_back(std::move(name), parse_argument());
    });
    return values;
  }

  Subgraph parse_subgraph() {
    lexer_.take();
    lexer_.expect("{");
    const auto inner = std::make_shared<Graph>(graph_.shared_ops());
    Parser(lexer_, *inner).run(true);
    here([&] { verify(*inner); });
    return inner;
  }

  // Files that release 0.1 wrote have a subgraph as JSON in a string.
  void migrate_subgraphs(const Op& op, std::vector<Arg>& args) const {
    for (size_t i = 0; i < std::min(args.size(), op.schema.parameters.size()); ++i) {
      const Parameter& parameter = op.schema.parameters[i];
      if (parameter.type == "Graph" && args[i].is<std::string>())
        args[i] =
            Subgraph(parse_json(args[i].as<std::string>(), graph_.shared_ops(), parameter.name));
    }
  }

  Arg parse_argument() {
    const Lexer::Nesting nesting(lexer_);
    const Token token = lexer_.peek();
    if (token.kind == Token::Kind::String) return string();
    if (lexer_.at("%")) return reference();
    if (lexer_.accept("None")) return {};
    if (lexer_.at("graph") && lexer_.peek_second().text == "{") return parse_subgraph();
    if (lexer_.at("True") || lexer_.at("False")) return lexer_.take().text == "True";
    if (lexer_.accept("[")) {
      Arg::List elements;
      lexer_.list_until("]", [&] { elements.push_back(parse_argument()); });
      return elements;
    }
    if (!scope_.contains(token.text)) {
      if (auto literal = parse_named_literal()) return *std::move(literal);
    }
    const Expression number = parse_expression(lexer_, scope_);
    if (const Sym* integer = std::get_if<Sym>(&number)) return *integer;
    if (const Real* real = std::get_if<Real>(&number)) return *real;
    lexer_.fail_at(token, "a condition cannot be an argument");
  }

  std::optional<Arg> parse_named_literal() {
    const std::string word = lexer_.peek().text;
    if (const auto dtype = parse_dtype(word)) {
      lexer_.take();
      return *dtype;
    }
    const auto tag = parse_tag_kind(word);
    if (!tag && word != "complex") return std::nullopt;
    lexer_.take();
    lexer_.expect("(");
    Arg literal;
    if (tag) {
      literal = Tag{*tag, string()};
    } else {
      const double real = parse_real(lexer_, {}).example();
      lexer_.expect(",");
      literal = std::complex(real, parse_real(lexer_, {}).example());
    }
    lexer_.expect(")");
    return literal;
  }

  void parse_node() {
    std::vector<std::string> names;
    Types types;
    bool is_typed = true;
    if (lexer_.accept("(")) {
      lexer_.expect(")");
    } else {
      if (!lexer_.at("%") && !lexer_.at("None")) lexer_.fail_expecting("a statement");
      for (bool more = true; more; more = lexer_.accept(",")) {
        names.push_back(lexer_.accept("None") ? "" : value_name());
        types.push_back(lexer_.accept(":") ? std::optional(parse_type(lexer_, scope_))
                                           : std::nullopt);
        is_typed = is_typed && (types.back() || names.back().empty());
      }
    }
    lexer_.expect("=");
    Node& node = parse_call(is_typed ? &types : nullptr);
    if (node.results().size() != names.size()) {
      lexer_.fail_at(statement_, fmt::format("the op has {} results", node.results().size()));
    }
    for (Value* result : node.results()) {
      if (result == nullptr || names[result->index()].empty()) continue;
      result->set_name(names[result->index()]);
      define(result);
    }
    if (accept_on_line("in")) node.origin.module = module_reference();
    if (accept_on_line("at")) node.origin.source = string();
    if (accept_on_line("seq")) node.origin.sequence = lexer_.take_integer();
    if (accept_on_line("checkpoint"))
      node.origin.checkpoint = static_cast<int>(lexer_.take_integer());
    node.origin.is_saved_by_policy = accept_on_line("saves");
    if (accept_on_line("autograd")) {
      const std::string name = lexer_.take(Token::Kind::Name, "off or custom");
      node.origin.tracking = here([&] { return parse_tracking(name); });
    }
  }

  Node& parse_call(const Types* recorded) {
    const std::string name = lexer_.take_qualified_name();
    std::vector<Arg> positional;
    Keywords keywords;
    lexer_.expect("(");
    lexer_.list_until(")", [&] {
      if (lexer_.peek().kind == Token::Kind::Name && lexer_.peek_second().text == "=") {
        std::string keyword = lexer_.take().text;
        lexer_.take();
        keywords.emplace_back(std::move(keyword), parse_argument());
      } else {
        positional.push_back(parse_argument());
      }
    });
    return *here([&] {
      const Op& op = graph_.ops().get(name);
      migrate_subgraphs(op, positional);
      if (recorded == nullptr) return Builder(graph_, phase_).add(op, positional, keywords);
      return add_recorded(graph_, op, op.schema.bind(positional, keywords), *recorded, phase_)
          .first;
    });
  }

  Lexer& lexer_;
  Graph& graph_;
  Token statement_;
  Phase phase_ = Phase::Forward;
  SymbolScope scope_;
  std::unordered_map<std::string, Value*> values_;
};

}  // namespace

std::unique_ptr<Graph> parse_text(std::string_view text, std::shared_ptr<OpTable> ops,
                                  const std::string& file) {
  auto graph = std::make_unique<Graph>(std::move(ops));
  Lexer lexer(text, file);
  Parser(lexer, *graph).run(false);
  in_context([&] { return file; }, [&] { verify(*graph); });
  return graph;
}

}  // namespace graphopt
