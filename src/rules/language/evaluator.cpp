#include "rules/language/evaluator.h"

#include <algorithm>
#include <array>
#include <utility>

#include "ir/arithmetic.h"
#include "rules/language/attention_roles.h"
#include "rules/language/calls.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Kind = Expr::Kind;

std::string_view comparison_symbol(const Expr& expr) {
  static const std::map<std::string_view, std::string_view> symbols = {
      {"aten.eq", "=="}, {"aten.ne", "!="}, {"aten.lt", "<"},
      {"aten.le", "<="}, {"aten.gt", ">"},  {"aten.ge", ">="}};
  const auto found = symbols.find(expr.name);
  const bool compares =
      expr.kind == Kind::Call && expr.operands.size() == 2 && found != symbols.end();
  return compares ? found->second : "";
}

Condition precedes(const Arg& a, const Arg& b, bool or_equals) {
  if (a.is<Sym>() && b.is<Sym>()) return (or_equals ? less_equal : less)(a.as<Sym>(), b.as<Sym>());
  const Real x = a.to_real();
  const Real y = b.to_real();
  if (!x.is_constant() || !y.is_constant())
    fail<UnsupportedError>("symbolic reals cannot be ordered");
  return constant_truth(or_equals ? x.example() <= y.example() : x.example() < y.example());
}

Condition compare(std::string_view symbol, const Arg& a, const Arg& b) {
  if (symbol == "==") return same(a, b);
  if (symbol == "!=") return !same(a, b);
  const bool or_equals = symbol.size() == 2;
  return symbol[0] == '<' ? precedes(a, b, or_equals) : precedes(b, a, or_equals);
}

// Of the input that the value views or converts, as a weight is transposed, or cast by autocast.
std::optional<Input::Role> role_of(Value* value) {
  while (value->producer() != nullptr) {
    const Node& node = *value->producer();
    if (!node.is_view() && !node.op().traits.copy) return std::nullopt;
    value = node.operands()[0];
  }
  if (value->kind() != Value::Kind::Input) return std::nullopt;
  return value->graph().inputs()[value->index()].role;
}

Arg property(const std::string& name, const Arg& object) {
  if (name == "len") return static_cast<int64_t>(object.as<Arg::List>().size());
  if (!object.is<Value*>()) fail("only a tensor has a {}, and this is {}", name, object);
  if (name == "is_parameter" || name == "is_buffer") {
    return role_of(object.as<Value*>()) ==
           (name == "is_buffer" ? Input::Role::Buffer : Input::Role::Parameter);
  }
  if (name == "is_query") return is_query(*object.as<Value*>());
  if (name == "is_key") return is_key(*object.as<Value*>());
  const TensorType& type = object.as<Value*>()->type();
  if (name == "dtype") return type.dtype;
  if (name == "shape") return type.sizes;
  if (name == "stride") return type.strides;
  if (name == "ndim") return type.rank();
  if (name == "numel") return type.numel();
  if (name == "nbytes") return type.bytes();
  return name == "is_contiguous" ? is_dense(type, row_major(type.rank())) : is_float(type.dtype);
}

// Counted from the front.
int64_t position(const Arg& index, const Arg::List& list) {
  if (!index.as<Sym>().is_constant()) fail("the index {} is not constant", index);
  const int64_t given = index.as<Sym>().constant_term();
  return given < 0 ? given + std::ssize(list) : given;
}

Arg item(const Arg::List& list, const Arg& index) {
  const int64_t at = position(index, list);
  if (at < 0 || at >= std::ssize(list))
    fail(
        "{} has no item {}\n  help: a condition on .ndim, or a type such as [b, s, d], can come "
        "first",
        Arg(list), index);
  return list[at];
}

// The operands of aten.slice, with a list in place of the tensor.
Arg sublist(const Arg::List& operands) {
  const auto& list = operands[0].as<Arg::List>();
  if (operands.size() != 5 || !operands[4].is_number(1)) fail("a list is sliced without a step");
  const auto bound = [&](const Arg& index, int64_t lowest, int64_t otherwise) {
    return index.is_none() ? otherwise
                           : std::clamp<int64_t>(position(index, list), lowest, std::ssize(list));
  };
  const int64_t start = bound(operands[2], 0, 0);
  return Arg::List(list.begin() + start,
                   list.begin() + bound(operands[3], start, std::ssize(list)));
}

// What an ATen op, such as "floor_divide", gives for operands that are plain numbers.
std::optional<Arg> on_numbers(std::string_view op, const Arg::List& operands) {
  struct Operation {
    std::string_view name;  // as `compute` takes it
    size_t operands;
  };
  static const std::map<std::string_view, Operation> operations = {
      {"add", {"add", 2}},       {"sub", {"sub", 2}},  {"mul", {"mul", 2}},
      {"div", {"truediv", 2}},   {"pow", {"pow", 2}},  {"floor_divide", {"floordiv", 2}},
      {"remainder", {"mod", 2}}, {"min", {"min", 2}},  {"max", {"max", 2}},
      {"neg", {"neg", 1}},       {"sqrt", {"sqrt", 1}}};
  const auto found = operations.find(op);
  if (found == operations.end() || found->second.operands != operands.size()) return std::nullopt;
  std::vector<Expression> numbers;
  for (const Arg& operand : operands) {
    if (!operand.is_number()) return std::nullopt;
    numbers.push_back(operand.is<Sym>() ? Expression(operand.as<Sym>()) : operand.to_real());
  }
  const std::optional<Expression> result = compute(found->second.name, numbers);
  if (!result) return std::nullopt;
  if (const auto* integer = std::get_if<Sym>(&*result)) return *integer;
  return std::get<Real>(*result);
}

bool is_of_kind(const Arg& arg, const Variable& variable) {
  if (arg.is_none()) return variable.is_optional;
  switch (variable.kind) {
    case Variable::Kind::Tensor:
      return arg.is<Value*>();
    case Variable::Kind::Scalar:
      return arg.is_number();
    case Variable::Kind::Integer:
      return arg.is<Sym>();
    case Variable::Kind::List:
      return arg.is<Arg::List>();
    case Variable::Kind::DType:
      return arg.is<DType>();
    case Variable::Kind::Any:
      break;
  }
  return true;
}

}  // namespace

bool is_arithmetic(std::string_view name) {
  constexpr std::array kNames = {"add", "sub", "mul", "div",  "floor_divide", "remainder", "pow",
                                 "neg", "min", "max", "sqrt", "slice",        "eq",        "ne",
                                 "lt",  "le",  "gt",  "ge",   "promote_types"};
  return name.starts_with("aten.") &&
         std::ranges::count(kNames, name.substr(name.find('.') + 1)) > 0;
}

Condition same(const Arg& a, const Arg& b) {
  if (a.is<Sym>() && b.is<Sym>()) return equal(a.as<Sym>(), b.as<Sym>());
  if (a.is_number() && b.is_number()) return constant_truth(a.to_real() == b.to_real());
  if (!a.is<Arg::List>() || !b.is<Arg::List>()) return constant_truth(a == b);
  const auto& left = a.as<Arg::List>();
  const auto& right = b.as<Arg::List>();
  Condition all = constant_truth(left.size() == right.size());
  for (size_t i = 0; i < std::min(left.size(), right.size()); ++i) {
    if (left[i] != right[i]) all = std::move(all) && same(left[i], right[i]);
  }
  return all;
}

bool capture(const Expr& pattern, const Arg& found, const std::vector<Variable>& variables,
             Bindings& bindings) {
  if (pattern.kind == Kind::Variable) {
    if (bindings[pattern.slot]) return true;
    bindings[pattern.slot] = found;
    return is_of_kind(found, variables[pattern.slot]);
  }
  if (pattern.kind != Kind::List) return true;
  if (!found.is<Arg::List>()) return false;
  const auto& list = found.as<Arg::List>();
  const auto stars = std::ranges::count(pattern.operands, Kind::Star, &Expr::kind);
  if (stars > 1) fail("{}: a pattern's list can have only one '*' or '...'", pattern.location);
  const int64_t spare = std::ssize(list) - (std::ssize(pattern.operands) - stars);
  if (spare < 0 || (spare > 0 && stars == 0)) return false;
  auto next = list.begin();
  return std::ranges::all_of(pattern.operands, [&](const ExprRef& element) {
    if (element->kind != Kind::Star) return capture(*element, *next++, variables, bindings);
    next += spare;
    return capture(*element->operands[0], Arg::List(next - spare, next), variables, bindings);
  });
}

std::vector<Expectation> expected_types(const std::vector<Annotation>& annotations,
                                        const std::vector<Variable>& variables,
                                        const Bindings& bindings) {
  std::vector<Expectation> expectations;
  for (const auto& [slot, syntax] : annotations) {
    if (!bindings[slot] || !bindings[slot]->is<Value*>()) continue;
    for (const auto& [part, name] : {std::pair(&syntax.dtype, "dtype"),
                                     {&syntax.sizes, "shape"},
                                     {&syntax.strides, "stride"}}) {
      if (!*part) continue;
      expectations.push_back({part->get(), property(name, *bindings[slot]),
                              fmt::format("the {} of {}", name, variables[slot].name)});
    }
  }
  return expectations;
}

void Evaluator::need(const Condition& condition, std::string what) {
  if (!always(condition)) needs_.push_back({condition, std::move(what)});
}

Builder& Evaluator::builder() const {
  if (builder_ == nullptr)
    fail("an op cannot be called here, where only sizes and dtypes are known");
  return *builder_;
}

Arg Evaluator::evaluate(const Expr& expr) {
  const auto here = [&](const auto& action) {
    return in_context([&] { return expr.location; }, action);
  };
  switch (expr.kind) {
    case Kind::Literal:
      return expr.literal;
    case Kind::Variable:
      if (!bindings_[expr.slot] && expr.name == "_" && !expr.operands.empty())
        bindings_[expr.slot] = evaluate(*expr.operands[0]);  // an argument of a function
      if (!bindings_[expr.slot]) fail("{}: '{}' has no value here", expr.location, expr.name);
      return *bindings_[expr.slot];
    case Kind::List:
      return list(expr);
    case Kind::Item: {
      const Arg object = evaluate(*expr.operands[0]);
      const Arg index = evaluate(*expr.operands[1]);
      return here([&]() -> Arg {
        if (object.is<Value*>()) return builder().call("aten.select.int", {object, 0, index});
        return item(object.as<Arg::List>(), index);
      });
    }
    case Kind::Property: {
      const Arg object = evaluate(*expr.operands[0]);
      return here([&] { return property(expr.name, object); });
    }
    case Kind::Call:
      if (expr.is_tensor || comparison_symbol(expr).empty()) return call(expr);
      [[fallthrough]];
    case Kind::Logic:
      return decide(expr);
    case Kind::Either:
      if (expr.name == Expr::kIf)
        return evaluate(*expr.operands[decide(*expr.operands[0]) ? 1 : 2]);
      if (expr.name != "either") return evaluate(*expr.operands[0]);
      break;
    case Kind::Star:
      break;
  }
  fail("{}: {}", expr.location,
       expr.kind == Kind::Star ? "'*' belongs in a list" : "either() belongs in a pattern");
}

bool Evaluator::decide(const Expr& expr) {
  const Condition condition = test(expr);
  const Condition as_now = condition.example() ? condition : !condition;
  need(as_now, to_string(as_now));
  return condition.example();
}

Arg Evaluator::list(const Expr& expr) {
  const bool was_in_sizes = std::exchange(is_in_sizes_, !expr.is_tensor);
  Arg::List elements;
  for (const ExprRef& operand : expr.operands) {
    if (operand->kind != Kind::Star) {
      elements.push_back(evaluate(*operand));
      continue;
    }
    const Arg more = evaluate(*operand->operands[0]);
    if (!more.is<Arg::List>())
      fail("{}: '*' needs a list, and this is {}", operand->location, more);
    std::ranges::copy(more.as<Arg::List>(), std::back_inserter(elements));
  }
  is_in_sizes_ = was_in_sizes;
  return elements;
}

Arg Evaluator::call(const Expr& expr) {
  Arg::List positional;
  Keywords keywords;
  bool has_tensors = false;
  for (const ExprRef& operand : expr.operands) {
    Arg arg = evaluate(*operand);
    arg.for_each_value([&](const Value*) { has_tensors = true; });
    if (positional.size() < expr.positional_count()) {
      positional.push_back(std::move(arg));
    } else {
      keywords.emplace_back(expr.keywords[keywords.size()], std::move(arg));
    }
  }
  return in_context([&] { return expr.location; },
                    [&] {
                      // An optional operand that is absent adds nothing, and scales by nothing.
                      if ((expr.calls("aten.add") || expr.calls("aten.mul")) &&
                          positional.size() == 2 && keywords.empty()) {
                        if (positional[1].is_none()) return positional[0];
                        if (positional[0].is_none()) return positional[1];
                      }
                      if (!has_tensors && keywords.empty() && is_arithmetic(expr.name))
                        return arithmetic(expr.name, positional);
                      return build_call(builder(), expr, std::move(positional), keywords,
                                        before_adding);
                    });
}

Arg Evaluator::arithmetic(const std::string& name, const Arg::List& operands) {
  const std::string_view op = std::string_view(name).substr(name.find('.') + 1);
  if (op == "slice" && !operands.empty()) return sublist(operands);
  if (op == "promote_types" && operands.size() == 2)
    return promote(operands[0].as<DType>(), operands[1].as<DType>());
  if (op == "div" && is_in_sizes_ && operands.size() == 2 && operands[0].is<Sym>() &&
      operands[1].is<Sym>()) {
    const Sym& a = operands[0].as<Sym>();
    const Sym& b = operands[1].as<Sym>();
    need(equal(mod(a, b), 0), fmt::format("{} to be a multiple of {}", a, b));
    return floordiv(a, b);
  }
  if (std::optional<Arg> result = on_numbers(op, operands)) return *std::move(result);
  fail("{} is not defined for {}", op, fmt::join(operands, " and "));
}

Condition Evaluator::test(const Expr& expr) {
  if (expr.kind == Kind::Logic) {
    Condition left = test(*expr.operands[0]);
    if (expr.name == "not") return !left;
    // The right side may make sense only once the left has passed, as in Python.
    const bool is_and = expr.name == "and";
    if (prove(left) == (is_and ? Truth::No : Truth::Yes)) return constant_truth(!is_and);
    Condition right = test(*expr.operands[1]);
    return is_and ? std::move(left) && std::move(right) : std::move(left) || std::move(right);
  }
  if (const std::string_view symbol = comparison_symbol(expr); !symbol.empty()) {
    const Arg left = evaluate(*expr.operands[0]);
    const Arg right = evaluate(*expr.operands[1]);
    return in_context([&] { return expr.location; }, [&] { return compare(symbol, left, right); });
  }
  const Arg value = evaluate(expr);
  if (!value.is<bool>()) fail("{}: expected a condition, found {}", expr.location, value);
  return constant_truth(value.as<bool>());
}

std::string Evaluator::describe_failure(const Expr& condition) {
  if (condition.kind == Kind::Logic && condition.name == "and") {
    return describe_failure(*condition.operands[test(*condition.operands[0]).example() ? 1 : 0]);
  }
  const std::string_view symbol = comparison_symbol(condition);
  if (symbol.empty())
    return fmt::format("the condition at {} is false", without_folders(condition.location));
  return fmt::format("the condition at {} is false: {} {} {}", without_folders(condition.location),
                     evaluate(*condition.operands[0]), symbol, evaluate(*condition.operands[1]));
}

void Evaluator::run(const std::vector<Assignment>& steps) {
  for (const auto& [slots, expr] : steps) {
    const Arg value = evaluate(*expr);
    if (slots.size() == 1) {
      bindings_[slots[0]] = value;
      continue;
    }
    const size_t count = value.is<Arg::List>() ? value.as<Arg::List>().size() : 1;
    if (count != slots.size()) {
      fail("{}: there are {} names for {} results", expr->location, slots.size(), count);
    }
    for (size_t i = 0; i < count; ++i) bindings_[slots[i]] = value.as<Arg::List>()[i];
  }
}

}  // namespace graphopt::rules
