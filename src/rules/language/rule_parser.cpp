// Reads the statements of a rule file. docs/rules.md describes them.
#include <algorithm>
#include <set>
#include <utility>

#include "ir/lexer.h"
#include "rules/language/blocks.h"
#include "rules/language/declared_ops.h"
#include "rules/language/expression_reader.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

constexpr int64_t kLanguageVersion = 1;

// The functions that PyTorch turns into other ops before a graph is captured.
constexpr std::string_view kPrelude = R"(
def T(input): aten.t(input)
def mT(input): aten.transpose(input, -2, -1)
def bfloat16(input): aten.to(input, bfloat16)
def double(input): aten.to(input, float64)
def float(input): aten.to(input, float32)
def half(input): aten.to(input, float16)
def type_as(input, other): aten.to(input, other.dtype)
def square(input): input ** 2
def linear(input, weight, bias=None): input @ weight.T + bias
def softmax(input, dim, dtype=None): _softmax(input.to(dtype), dim, False)
def log_softmax(input, dim, dtype=None): _log_softmax(input.to(dtype), dim, False)
def layer_norm(input, normalized_shape, weight=None, bias=None, eps=1e-5): native_layer_norm(
    input, normalized_shape, weight, bias, eps)[0]
def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None
): _scaled_dot_product_flash_attention_for_cpu(
    query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]
)";

class RuleParser {
 public:
  RuleParser(Lexer& lexer, const Functions& functions) : lexer_(lexer), reader_(lexer, functions) {}

  Rule run() {
    const Token head = lexer_.take();
    rule_.location = lexer_.location(head);
    rule_.name = lexer_.take(Token::Kind::Name, "the rule's name");
    lexer_.expect("(");
    lexer_.list_until(")", [&] { parameter(); });
    lexer_.expect(":");
    for (end_line(lexer_); is_inside(lexer_, head); end_line(lexer_)) statement();
    rule_.variables = reader_.variables();
    check(head);
    return std::move(rule_);
  }

 private:
  using Names = std::vector<Token>;

  void parameter() {
    using Kind = Variable::Kind;
    static const std::map<std::string, Kind, std::less<>> kinds = {
        {"Tensor", Kind::Tensor}, {"Scalar", Kind::Scalar}, {"float", Kind::Scalar},
        {"int", Kind::Integer},   {"List", Kind::List},     {"DType", Kind::DType},
        {"Any", Kind::Any}};
    const Token name = take_name(lexer_, "a parameter");
    Variable variable;
    std::optional<TypeSyntax> type;
    if (lexer_.accept(":")) {
      if (kinds.contains(lexer_.peek().text)) {
        variable.kind = kinds.at(lexer_.take().text);
      } else {
        type = reader_.type(true);
      }
      variable.is_optional = lexer_.accept("?") || variable.kind == Kind::Any;
    }
    const int slot = reader_.declare(name, variable)->slot;
    rule_.captures.push_back(slot);
    parameters_.push_back(name);
    if (type) rule_.annotations.push_back({slot, *type});
  }

  // Whether "a, b =" comes next.
  [[nodiscard]] bool at_assignment() const {
    Lexer ahead = lexer_;
    while (ahead.take().kind == Token::Kind::Name) {
      if (!ahead.accept(",")) return ahead.at("=");
    }
    return false;
  }

  Names names() {
    Names names = {take_name(lexer_, "a name")};
    while (lexer_.accept(",")) names.push_back(take_name(lexer_, "a name"));
    return names;
  }

  Names assigned_names() {
    Names assigned = names();
    lexer_.expect("=");
    return assigned;
  }

  void statement() {
    const Token keyword = lexer_.peek();
    if (at_assignment()) {
      assignment();
    } else if (lexer_.accept("match")) {
      if (!rule_.patterns.empty()) refuse(keyword, "comes once; write alternatives with either()");
      rule_.patterns = values();
      choose_target();
    } else if (lexer_.accept("in")) {
      place();
    } else if (lexer_.accept("where")) {
      rule_.conditions.push_back(reader_.expression());
    } else if (lexer_.at("replace") || lexer_.at("pack") || lexer_.at("unpack") ||
               lexer_.at("backward") || lexer_.at("gradient")) {
      if (rule_.patterns.empty()) refuse(keyword, "must follow 'match'");
      action(lexer_.take());
    } else {
      lexer_.fail_expecting(
          "an assignment, or one of match, in, where, replace, pack, unpack, backward and "
          "gradient");
    }
  }

  [[noreturn]] void refuse(const Token& keyword, std::string_view why) const {
    lexer_.fail_at(keyword, fmt::format("'{}' {}", keyword.text, why));
  }

  void action(const Token& keyword) {
    if (keyword.text == "gradient") {
      if (!rule_.backward) refuse(keyword, "must follow 'backward'");
      return gradient();
    }
    if (rule_.backward) refuse(keyword, "cannot follow 'backward'");
    if (keyword.text == "backward") {
      rule_.backward.emplace();
      for (const Token& name : names())
        rule_.backward->tangents.push_back(reader_.declare(name, {})->slot);
      lexer_.accept(":");
    } else if (!rule_.unpacking.empty()) {
      refuse(keyword, "cannot follow 'unpack'");
    } else if (keyword.text == "unpack") {
      rule_.unpacking.push_back({{reader_.temporary()}, reader_.expression()});
    } else if (!rule_.replacements.empty() || !rule_.packed.empty()) {
      refuse(keyword, "cannot follow 'replace' or 'pack'");
    } else if (keyword.text == "replace") {
      rule_.replacements = values();
    } else if (at_assignment()) {
      for (const ExprRef& variable : assignment()) rule_.packed.push_back(variable->slot);
    } else {
      rule_.packed = {reader_.temporary()};
      rule_.steps.push_back({rule_.packed, reader_.expression()});
    }
  }

  // Expressions, or an assignment that stands for its names.
  std::vector<ExprRef> values() {
    if (at_assignment()) return assignment();
    std::vector<ExprRef> values = {reader_.expression()};
    while (lexer_.accept(",")) values.push_back(reader_.expression());
    return values;
  }

  // Before 'match' it names parts of the pattern, and after it builds nodes.
  std::vector<ExprRef> assignment() {
    const Names assigned = assigned_names();
    const ExprRef value = reader_.tuple();
    const bool builds = !rule_.patterns.empty() && value->is_tensor;
    std::vector<ExprRef> variables;
    Assignment step{.value = value};
    for (const Token& name : assigned) {
      const ExprRef part =
          assigned.size() == 1 ? value : reader_.item(name, value, std::ssize(variables));
      if (value->is_tensor) {
        variables.push_back(reader_.declare(name, {}, builds ? nullptr : part));
      } else {
        reader_.define(name, variables.emplace_back(part));
      }
      step.slots.push_back(variables.back()->slot);
    }
    if (builds) (rule_.backward ? rule_.backward->steps : rule_.steps).push_back(std::move(step));
    return variables;
  }

  void gradient() {
    Assignment step;
    for (const Token& name : assigned_names()) {
      step.slots.push_back(reader_.temporary());
      if (name.text == "_") continue;
      const ExprRef of = reader_.lookup(name);
      const bool is_captured = std::ranges::count(rule_.captures, of->slot) > 0;
      if (!of->is_tensor || !(is_captured || std::ranges::count(rule_.patterns, of) > 0)) {
        refuse(name, "is neither a tensor that the rule captures nor the one that it matches");
      }
      if (std::ranges::count(rule_.backward->gradients, of->slot, &BackwardHalf::Gradient::of) >
          0) {
        refuse(name, "already has a gradient");
      }
      rule_.backward->gradients.push_back({of->slot, step.slots.back()});
    }
    step.value = reader_.tuple();
    rule_.backward->steps.push_back(std::move(step));
  }

  void place() {
    for (bool more = true; more; more = lexer_.accept(",")) {
      if (lexer_.at("forward") || lexer_.at("backward")) {
        if (!std::exchange(names_phase_, true)) rule_.in_forward = false;
        (lexer_.take().text == "forward" ? rule_.in_forward : rule_.in_backward) = true;
      } else {
        const bool is_class = lexer_.accept("class");
        rule_.modules.push_back(
            {lexer_.take(Token::Kind::String, "forward, backward, \"a.path\" or class \"Name\""),
             is_class});
      }
    }
  }

  void choose_target() {
    const Expr& first = *rule_.patterns.front();
    const bool is_module = first.calls("aten.module");
    if (!is_module && !first.calls("aten.saved")) return;
    rule_.target = is_module ? Rule::Target::Module : Rule::Target::Saved;
    const auto is_capture = [](const ExprRef& operand) {
      return operand->kind == Expr::Kind::Variable && operand->operands.empty();
    };
    if (rule_.patterns.size() > 1 || !std::ranges::all_of(first.operands, is_capture) ||
        (!is_module && first.operands.size() != 1)) {
      fail("{}: {} stands alone in 'match', and takes {}", first.location,
           is_module ? "module()" : "saved()",
           is_module ? "only parameters of the rule" : "one parameter of the rule");
    }
  }

  void check(const Token& head) const {
    const auto require = [&](bool holds, std::string_view otherwise) {
      if (!holds) lexer_.fail_at(head, fmt::format("rule '{}' {}", rule_.name, otherwise));
    };
    const bool replaces = !rule_.replacements.empty();
    const bool touches_backward =
        !rule_.packed.empty() || !rule_.unpacking.empty() || rule_.backward;
    require(!rule_.patterns.empty(), "has no 'match'");
    require(replaces || !rule_.packed.empty(), "has neither 'replace' nor 'pack'");
    require(!rule_.in_backward || (!touches_backward && rule_.target == Rule::Target::Pattern),
            "is 'in backward', so it can only replace a pattern");
    require(rule_.target != Rule::Target::Module || !rule_.modules.empty(),
            "matches a module, and must say which: in class \"Name\", or in \"a.path\"");
    require(rule_.target != Rule::Target::Saved || !replaces,
            "matches saved(), so it can only 'pack'");
    require(!rule_.backward || replaces, "has a 'backward', which needs a 'replace'");
    require(!rule_.backward || !rule_.backward->gradients.empty(),
            "has a 'backward' but no 'gradient'");
    require((rule_.packed.empty() && rule_.unpacking.empty()) || rule_.patterns.size() == 1,
            "packs, so it must match one value");
    check_captures();
  }

  void check_captures() const {
    std::set<int> matched;
    const auto collect = [&](const ExprRef& root) {
      if (root) root->visit([&](const Expr& expr) { matched.insert(expr.slot); });
    };
    std::ranges::for_each(rule_.patterns, collect);
    for (const auto& [slot, type] : rule_.annotations) {
      for (const ExprRef& part : {type.dtype, type.sizes, type.strides}) collect(part);
    }
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!matched.contains(rule_.captures[i])) refuse(parameters_[i], "is not in the pattern");
    }
  }

  Lexer& lexer_;
  ExpressionReader reader_;
  Rule rule_;
  Names parameters_;
  bool names_phase_ = false;
};

Entry parse_group(Lexer& lexer, const Functions& functions) {
  const Token head = lexer.take();
  Entry group{.name = lexer.take(Token::Kind::Name, "the group's name"), .is_group = true};
  lexer.expect(":");
  end_line(lexer);
  while (group.rules.empty() || is_inside(lexer, head)) {
    if (!lexer.at("rule") || !is_inside(lexer, head)) lexer.fail_expecting("an indented 'rule'");
    const Rule& rule = group.rules.emplace_back(RuleParser(lexer, functions).run());
    if (rule.target == Rule::Target::Saved) {
      fail("{}: a rule that matches saved() cannot be in a group", rule.location);
    }
  }
  return group;
}

class FileParser {
 public:
  FileParser(std::string_view text, const std::string& file, OpTable& ops, Functions& functions)
      : lexer_(text, file), ops_(ops), functions_(functions) {}

  void run(const BlockReader& read_block) {
    if (lexer_.accept("version")) version();
    for (end_line(lexer_); !lexer_.at_end(); end_line(lexer_)) {
      if (lexer_.at("op")) {
        op();
      } else if (lexer_.accept("def")) {
        function();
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
    ExpressionReader reader(lexer_, functions_);
    Function function;
    lexer_.expect("(");
    lexer_.list_until(")", [&] {
      const Token parameter = take_name(lexer_, "a parameter");
      function.parameters.push_back(reader.declare(parameter, {})->name);
      function.defaults.push_back(lexer_.accept("=") ? closed_expression() : nullptr);
    });
    lexer_.expect(":");
    lexer_.accept("return");
    function.body = reader.expression();
    if (reader.variables().size() > function.parameters.size()) {
      lexer_.fail_at(name, "a function cannot hold '_' or '...'");
    }
    functions_[name.text] = std::move(function);
  }

  ExprRef closed_expression() {
    const Token first = lexer_.peek();
    ExpressionReader reader(lexer_, functions_);
    ExprRef expr = reader.expression();
    if (!reader.variables().empty()) lexer_.fail_at(first, "a default must be a constant");
    return expr;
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
    if (lexer_.accept(":")) {
      for (end_line(lexer_); is_inside(lexer_, head); end_line(lexer_)) {
        if (lexer_.at("pure") && lexer_.peek_second().text != ":") {
          lexer_.take();
          op.traits.random = op.traits.stateful = false;
        } else if (lexer_.at("in_place") && lexer_.peek_second().text != ":") {
          const Token keyword = lexer_.take();
          const std::string name = lexer_.take_qualified_name();
          in_context([&] { return lexer_.location(keyword); },
                     [&] { pair_with_writer(op, ops_.get(name)); });
        } else {
          cases.push_back(shape_case(op.schema));
        }
      }
    }
    if (!cases.empty()) add_shape_cases(op, std::move(cases));
    ops_.add(std::move(op));
  }

  ShapeCase shape_case(const Schema& schema) {
    const Token first = lexer_.peek();
    ExpressionReader reader(lexer_, functions_);
    for (const Parameter& parameter : schema.parameters) {
      Token name = first;
      name.text = parameter.name.empty() ? "_" : parameter.name;
      reader.declare(name, {.kind = parameter.type == "Tensor" ? Variable::Kind::Tensor
                                                               : Variable::Kind::Any});
    }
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
};

}  // namespace

void parse_blocks(std::string_view text, const std::string& file, OpTable& ops,
                  const BlockReader& read_block) {
  Functions functions;
  FileParser(kPrelude, "<prelude>", ops, functions).run(read_block);
  ExprRef& linear = functions.at("linear").body;
  Expr addition = *linear;
  addition.adds_bias = true;
  linear = std::make_shared<const Expr>(std::move(addition));
  FileParser(text, file, ops, functions).run(read_block);
}

std::vector<Entry> parse_rules(std::string_view text, const std::string& file, OpTable& ops) {
  std::vector<Entry> entries;
  parse_blocks(text, file, ops, [&](Lexer& lexer, const Functions& functions) {
    if (lexer.at("rule")) {
      Rule rule = RuleParser(lexer, functions).run();
      entries.push_back({rule.name, {std::move(rule)}});
    } else if (lexer.at("group")) {
      entries.push_back(parse_group(lexer, functions));
    } else {
      lexer.fail_expecting("'rule', 'group', 'op' or 'def', or a line that is indented more");
    }
  });
  return entries;
}

}  // namespace graphopt::rules
