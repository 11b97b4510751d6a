#include "rules/match/checks.h"

#include <algorithm>
#include <ranges>

#include "rules/language/evaluator.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using Kind = Check::Kind;

// Dims counted from the back, which is how rules that serve any rank name them.
Arg from_back(const Arg& dims, const Sym& rank) {
  if (dims.is<Sym>()) return dims.as<Sym>().example() < 0 ? dims : Arg(dims.as<Sym>() - rank);
  if (!dims.is<Arg::List>()) return dims;
  Arg::List list = dims.as<Arg::List>();
  for (Arg& dim : list) dim = from_back(dim, rank);
  return list;
}

Arg sorted(const Arg& dims) {
  if (!dims.is<Arg::List>()) return dims;
  Arg::List list = dims.as<Arg::List>();
  std::ranges::sort(list, {},
                    [](const Arg& dim) { return dim.is<Sym>() ? dim.as<Sym>().example() : 0; });
  return list;
}

// As Python's slices clamp it.
Arg slice_bound(const Arg& bound, const Sym& size, const Sym& otherwise) {
  if (!bound.is<Sym>()) return bound.is_none() ? Arg(otherwise) : bound;
  const Sym& given = bound.as<Sym>();
  if (given == std::numeric_limits<int64_t>::max()) return size;
  return given.example() < 0 ? max(given + size, 0) : min(given, size);
}

Arg piece_range(const Check& check, const Arg& lengths) {
  if (lengths.is<Sym>()) {
    const Sym& given = lengths.as<Sym>();
    const Sym length = check.kind == Kind::Chunks ? ceildiv(check.extent, given) : given;
    return Shape{length * check.index, min(length * (check.index + 1), check.extent)};
  }
  if (!lengths.is<Arg::List>() || check.index >= std::ssize(lengths.as<Arg::List>()))
    return lengths;
  Shape range = {0, 0};
  for (int64_t i = 0; i <= check.index; ++i)
    range = {range[1], range[1] + lengths.as<Arg::List>()[i].as<Sym>()};
  return range;
}

// What a variable in the check's pattern captures.
Arg to_capture(const Check& check) {
  if (check.kind == Kind::Dims || check.kind == Kind::DimSet)
    return from_back(check.found, check.extent);
  if (check.kind != Kind::Split && check.kind != Kind::Chunks) return check.found;
  if (check.pattern->kind == Expr::Kind::List && check.node->call().has("split_sizes")) {
    return check.node->call().arg("split_sizes");
  }
  const auto& range = check.found.as<Arg::List>();
  const Sym length =
      check.index == 0 ? range[1].as<Sym>() : floordiv(range[0].as<Sym>(), check.index);
  return check.kind == Kind::Split || length.example() == 0 ? length
                                                            : ceildiv(check.extent, length);
}

bool bind(const Check& check, Site& site) {
  if (check.pattern == nullptr || check.kind == Kind::Clause) return true;
  bool has_variables = check.pattern->kind == Expr::Kind::Variable;
  if (check.pattern->kind == Expr::Kind::List) {
    has_variables = std::ranges::any_of(check.pattern->operands, [](const ExprRef& element) {
      return element->kind != Expr::Kind::Literal;
    });
  }
  if (!has_variables) return true;
  Arg found = to_capture(check);
  const std::vector<Variable>& variables = site.rule->variables;
  if (check.pattern->kind == Expr::Kind::Variable &&
      variables[check.pattern->slot].kind == Variable::Kind::Integer && found.is<Arg::List>() &&
      found.as<Arg::List>().size() == 1) {
    found = Arg(found.as<Arg::List>()[0]);
  }
  return capture(*check.pattern, found, variables, site.bindings);
}

bool has_sizes(const Check& check, const Arg::List& wanted) {
  const auto& found = check.found.as<Arg::List>();
  if (wanted.size() != found.size()) return false;
  return std::ranges::all_of(std::views::iota(size_t{0}, wanted.size()), [&](size_t i) {
    return wanted[i].is_number(-1) || always(same(wanted[i], found[i])) ||
           (i < check.as_written.size() && wanted[i] == check.as_written[i]);
  });
}

// Functions such as rms_norm round a number to f32 before they hand it on.
bool is_rounded(const Check& check, const Arg& wanted) {
  if (!wanted.is<Real>() || !check.found.is<Real>()) return false;
  const double exact = wanted.as<Real>().example();
  return wanted == Arg(exact) && check.found == Arg(double{static_cast<float>(exact)});
}

bool agrees(const Check& check, Arg wanted) {
  Arg found = check.found;
  // A lone integer stands for a list of them, as it does in a call.
  if (wanted.is<Sym>() && found.is<Arg::List>() && check.kind != Kind::Split &&
      check.kind != Kind::Chunks) {
    wanted = Arg::List(std::max<size_t>(found.as<Arg::List>().size(), 1), wanted);
  }
  switch (check.kind) {
    case Kind::Clause:
    case Kind::Exact:
      if (is_rounded(check, wanted)) return true;
      break;
    case Kind::Number:
      if (wanted.is<Real>() != found.is<Real>()) return false;
      break;
    case Kind::Dims:
    case Kind::DimSet:
      wanted = from_back(wanted, check.extent);
      found = from_back(found, check.extent);
      if (check.kind == Kind::DimSet) return always(same(sorted(wanted), sorted(found)));
      break;
    case Kind::Sizes:
      if (!wanted.is<Arg::List>()) return false;
      return has_sizes(check, wanted.as<Arg::List>());
    case Kind::Start:
    case Kind::End:
      wanted = slice_bound(wanted, check.extent, check.kind == Kind::Start ? 0 : check.extent);
      break;
    case Kind::Split:
    case Kind::Chunks:
      wanted = piece_range(check, wanted);
      break;
  }
  return always(same(wanted, found));
}

Arg::List acceptable(const Check& check, Evaluator& evaluator) {
  if (check.pattern == nullptr) return {check.fallback};
  if (check.pattern->kind != Expr::Kind::Either) return {evaluator.evaluate(*check.pattern)};
  Arg::List choices;
  for (const ExprRef& choice : check.pattern->choices())
    choices.push_back(evaluator.evaluate(*choice));
  return choices;
}

std::string describe_difference(const Check& check, const std::string& wanted) {
  const std::string owner =
      check.node != nullptr ? describe(*check.node) : std::string(check.owner);
  const std::string subject = fmt::format("{} of {} is {}", check.parameter, owner, check.found);
  if (check.pattern == nullptr)
    return fmt::format("{}, but the pattern leaves it at {}", subject, wanted);
  return fmt::format("{}, but the pattern has {} ({})", subject, wanted,
                     without_folders(check.pattern->location));
}

bool is_with(const Check& check) {
  return check.kind == Kind::Clause && check.pattern->name == Expr::kWith;
}

// What may be absent and was not found is None, unless a `with` is about to give it a value.
void bind_absent(Site& site, const std::vector<Check>& checks) {
  const std::vector<Variable>& variables = site.rule->variables;
  for (int slot = 0; slot < std::ssize(variables); ++slot) {
    const auto gives_it = [&](const Check& check) {
      return is_with(check) && check.pattern->operands[0]->slot == slot;
    };
    if (!site.bindings[slot] && variables[slot].is_optional && variables[slot].name != "_" &&
        std::ranges::none_of(checks, gives_it))
      site.bindings[slot].emplace();
  }
}

// Why the clause does not hold, or nothing.
std::string object_to_clause(const Check& clause, Site& site, Evaluator& evaluator) {
  const Expr& expr = *clause.pattern;
  if (!is_with(clause)) {
    const Condition holds = evaluator.test(expr);
    if (holds.example()) evaluator.need(holds, fmt::format("the form of {}", expr.written_in));
    return holds.example()
               ? ""
               : fmt::format("it is not {}: {}", expr.written_in, evaluator.describe_failure(expr));
  }
  const Check given{clause.node, "an argument", expr.operands[0].get(),
                    evaluator.evaluate(*expr.operands[1])};
  if (!bind(given, site)) return describe_difference(given, "another kind of argument");
  const Arg wanted = evaluator.evaluate(*given.pattern);
  return agrees(given, wanted) ? "" : describe_difference(given, fmt::format("{}", wanted));
}

}  // namespace

std::optional<Miss> complete(Site& site, const std::vector<Check>& checks, bool explains) {
  const Rule& rule = *site.rule;
  int progress = 0;
  const auto miss = [&](const auto& reason) { return Miss{progress, explains ? reason() : ""}; };

  // A module's tensors come as checks, and their types may give sizes their names.
  for (const Check& check : checks) {
    if (rule.target == Rule::Target::Module && !bind(check, site))
      return miss([&] { return describe_difference(check, "another kind of argument"); });
  }
  const std::vector<Expectation> types =
      expected_types(rule.annotations, rule.variables, site.bindings);
  for (const Expectation& type : types) {
    if (capture(*type.pattern, type.found, rule.variables, site.bindings)) continue;
    return miss([&] {
      return fmt::format("{} is {}, which does not fit {}", type.what, type.found,
                         without_folders(type.pattern->location));
    });
  }
  for (const Check& check : checks) {
    if (!bind(check, site))
      return miss([&] { return describe_difference(check, "another kind of argument"); });
  }
  bind_absent(site, checks);

  Evaluator evaluator(site.bindings);
  for (const Expectation& type : types) {
    const Arg wanted = evaluator.evaluate(*type.pattern);
    if (always(same(wanted, type.found))) continue;
    return miss([&] {
      return fmt::format("{} is {}, but the rule has {} ({})", type.what, type.found, wanted,
                         without_folders(type.pattern->location));
    });
  }
  for (const Check& check : checks) {
    if (check.kind == Kind::Clause) continue;
    ++progress;
    const Arg::List choices = acceptable(check, evaluator);
    if (std::ranges::none_of(choices, [&](const Arg& wanted) { return agrees(check, wanted); })) {
      return miss([&] {
        return describe_difference(check, fmt::format("{}", fmt::join(choices, " or ")));
      });
    }
  }
  for (const Check& check : checks) {
    if (check.kind != Kind::Clause) continue;
    ++progress;
    if (std::string reason = object_to_clause(check, site, evaluator); !reason.empty())
      return Miss{progress, std::move(reason)};
  }
  for (const ExprRef& condition : rule.conditions) {
    ++progress;
    const Condition holds = evaluator.test(*condition);
    if (!holds.example()) {
      Miss failed = miss([&] { return evaluator.describe_failure(*condition); });
      if (!always(!holds)) failed.while_true = !holds;
      return failed;
    }
    evaluator.need(holds, fmt::format("its condition at {}", without_folders(condition->location)));
  }
  for (const Guard& need : evaluator.needs()) {
    if (need.condition.example()) continue;
    Miss failed = miss([&] { return "the rule needs " + need.reason; });
    if (!always(!need.condition)) failed.while_true = !need.condition;
    return failed;
  }
  site.guards = evaluator.needs();
  return std::nullopt;
}

}  // namespace graphopt::rules
