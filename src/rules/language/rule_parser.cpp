// Reads the statements of a rule file. docs/rules.md describes them.
#include <algorithm>
#include <set>
#include <utility>

#include "ir/lexer.h"
#include "rules/language/blocks.h"
#include "rules/language/expression_reader.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

class RuleParser {
 public:
  RuleParser(Lexer& lexer, const Functions& functions) : lexer_(lexer), reader_(lexer, functions) {}

  Rule run(const Token& head) {
    lexer_.take();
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

  OpBackward run_for_op(const Token& head, const Schema& schema) {
    reader_.declare_parameters(schema);
    for (size_t i = 0; i < schema.parameters.size(); ++i)
      rule_.captures.push_back(static_cast<int>(i));
    OpBackward backward;
    if (lexer_.accept("results")) {
      for (const Token& name : names()) backward.results.push_back(reader_.declare(name, {})->slot);
      end_line(lexer_);
    }
    if (!lexer_.at("backward") || !is_inside(lexer_, head)) lexer_.fail_expecting("'backward'");
    const Token keyword = lexer_.take();
    action(keyword);
    for (end_line(lexer_); is_inside(lexer_, head) && (at_assignment() || lexer_.at("gradient"));
         end_line(lexer_))
      statement();
    backward.half = std::move(rule_.backward).value();
    if (backward.half.gradients.empty()) refuse(keyword, "needs a 'gradient'");
    backward.variables = reader_.variables();
    return backward;
  }

  OpFormula run_for_formula(const Token& head, const Schema& schema) {
    reader_.declare_parameters(schema);
    is_formula_ = true;
    for (; is_inside(lexer_, head) && at_assignment(); end_line(lexer_)) assignment();
    if (!is_inside(lexer_, head) || !lexer_.accept("return")) lexer_.fail_expecting("'return'");
    const ExprRef results = reader_.tuple();
    return {reader_.variables(), std::move(rule_.steps), results};
  }

 private:
  using Names = std::vector<Token>;

  void parameter() {
    const Token name = take_name(lexer_, "a parameter");
    Variable variable;
    std::optional<TypeSyntax> type;
    if (lexer_.accept(":")) {
      if (const std::optional<Variable> kind = parse_variable_kind(lexer_)) {
        variable = *kind;
      } else {
        type = reader_.type(true);
        variable.is_optional = lexer_.accept("?");
      }
    }
    const int slot = reader_.declare(name, variable)->slot;
    rule_.captures.push_back(slot);
    parameters_.push_back(name);
    if (type) rule_.annotations.push_back({slot, *type});
  }

  [[nodiscard]] bool at_assignment() const { return rules::at_assignment(lexer_); }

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
               lexer_.at("backward") || lexer_.at("gradient") || lexer_.at("recompute")) {
      if (!is_after_match()) refuse(keyword, "must follow 'match'");
      action(lexer_.take());
    } else {
      lexer_.fail_expecting(
          "an assignment, or one of match, in, where, replace, pack, unpack, recompute, backward "
          "and gradient");
    }
  }

  [[nodiscard]] bool is_after_match() const {
    return !rule_.patterns.empty() || rule_.backward || is_formula_;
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
    if (keyword.text == "recompute") {
      rule_.recomputes = true;
    } else if (keyword.text == "backward") {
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
    const bool has_several =
        values.size() == 1 && values[0]->is_named_pattern && values[0]->kind == Expr::Kind::List;
    return has_several ? values[0]->operands : values;
  }

  // Before 'match' it names parts of the pattern, and after it builds nodes.
  std::vector<ExprRef> assignment() {
    const Names assigned = assigned_names();
    const ExprRef value = reader_.tuple();
    const bool builds = is_after_match() && value->is_tensor;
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

  static bool is_plain(const ExprRef& operand) {
    if (operand->kind == Expr::Kind::List) return std::ranges::all_of(operand->operands, is_plain);
    return !operand->is_tensor || operand->operands.empty();
  }

  void choose_target() {
    const Expr& first = *rule_.patterns.front();
    const bool is_module = first.calls("aten.module");
    if (!is_module && !first.calls("aten.saved")) return;
    rule_.target = is_module ? Rule::Target::Module : Rule::Target::Saved;
    const auto is_capture = [](const ExprRef& operand) {
      return operand->kind == Expr::Kind::Variable && operand->operands.empty();
    };
    const auto positional = std::span(first.operands).first(first.positional_count());
    if (rule_.patterns.size() > 1 || !std::ranges::all_of(positional, is_capture) ||
        !std::ranges::all_of(first.operands, is_plain) ||
        (!is_module && (first.operands.size() != 1 || positional.empty()))) {
      fail("{}: {} stands alone in 'match', and takes {}", first.location,
           is_module ? "module()" : "saved()",
           is_module ? "only parameters of the rule; or by name, constants and lists too"
                     : "one parameter of the rule");
    }
  }

  void check(const Token& head) const {
    const auto require = [&](bool holds, std::string_view otherwise) {
      if (!holds) lexer_.fail_at(head, fmt::format("rule '{}' {}", rule_.name, otherwise));
    };
    const bool replaces = !rule_.replacements.empty();
    const bool touches_backward =
        !rule_.packed.empty() || !rule_.unpacking.empty() || rule_.backward || rule_.recomputes;
    require(!rule_.patterns.empty(), "has no 'match'");
    require(replaces || !rule_.packed.empty() || rule_.recomputes,
            "has neither 'replace' nor 'pack' nor 'recompute'");
    require(!rule_.recomputes || (rule_.packed.empty() && rule_.unpacking.empty()),
            "cannot both pack a value and recompute it");
    require(!rule_.in_backward || (!touches_backward && rule_.target == Rule::Target::Pattern),
            "is 'in backward', so it can only replace a pattern");
    require(rule_.target != Rule::Target::Module || !rule_.modules.empty(),
            "matches a module, and must say which: in class \"Name\", or in \"a.path\"");
    require(rule_.target != Rule::Target::Saved || (!replaces && !rule_.recomputes),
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
  bool is_formula_ = false;
};

Entry parse_group(Lexer& lexer, const Functions& functions) {
  const Token head = lexer.take();
  Entry group{.name = lexer.take(Token::Kind::Name, "the group's name"), .is_group = true};
  lexer.expect(":");
  end_line(lexer);
  while (group.rules.empty() || is_inside(lexer, head)) {
    if (!lexer.at("rule") || !is_inside(lexer, head)) lexer.fail_expecting("an indented 'rule'");
    Rule& rule = group.rules.emplace_back(RuleParser(lexer, functions).run(Token(lexer.peek())));
    rule.is_in_group = true;
    if (rule.target == Rule::Target::Saved) {
      fail("{}: a rule that matches saved() cannot be in a group", rule.location);
    }
  }
  return group;
}

// `also rule` gives the rule before it another form.
Entry parse_rule(Lexer& lexer, const Functions& functions, const std::vector<Entry>& earlier) {
  const Token head = lexer.peek();
  const bool is_another_form = lexer.accept("also");
  if (!lexer.at("rule")) lexer.fail_expecting("'rule'");
  Rule rule = RuleParser(lexer, functions).run(head);
  rule.is_another_form = is_another_form;
  if (is_another_form &&
      (earlier.empty() || earlier.back().is_group || earlier.back().name != rule.name))
    lexer.fail_at(head, "'also' must follow a rule of the same name");
  return {rule.name, {std::move(rule)}};
}

}  // namespace

std::optional<Variable> parse_variable_kind(Lexer& lexer) {
  using Kind = Variable::Kind;
  static const std::map<std::string, Kind, std::less<>> kinds = {
      {"Tensor", Kind::Tensor}, {"Scalar", Kind::Scalar}, {"float", Kind::Scalar},
      {"int", Kind::Integer},   {"List", Kind::List},     {"DType", Kind::DType},
      {"Any", Kind::Any}};
  if (!kinds.contains(lexer.peek().text)) return std::nullopt;
  const Kind kind = kinds.at(lexer.take().text);
  return Variable{.kind = kind, .is_optional = lexer.accept("?") || kind == Kind::Any};
}

bool at_assignment(const Lexer& lexer) {
  Lexer ahead = lexer;
  while (ahead.take().kind == Token::Kind::Name) {
    if (!ahead.accept(",")) return ahead.at("=");
  }
  return false;
}

OpFormula parse_op_formula(Lexer& lexer, const Functions& functions, const Token& head,
                           const Schema& schema) {
  return RuleParser(lexer, functions).run_for_formula(head, schema);
}

OpBackward parse_op_backward(Lexer& lexer, const Functions& functions, const Token& head,
                             const Schema& schema) {
  return RuleParser(lexer, functions).run_for_op(head, schema);
}

std::vector<Entry> parse_rules(std::string_view text, const std::string& file, OpTable& ops) {
  std::vector<Entry> entries;
  parse_blocks(text, file, ops, [&](Lexer& lexer, const Functions& functions) {
    if (lexer.at("rule") || lexer.at("also")) {
      entries.push_back(parse_rule(lexer, functions, entries));
    } else if (lexer.at("group")) {
      entries.push_back(parse_group(lexer, functions));
    } else {
      lexer.fail_expecting(
          "'rule', 'group', 'op', 'def' or 'pattern', or a line that is indented more");
    }
  });
  return entries;
}

}  // namespace graphopt::rules
