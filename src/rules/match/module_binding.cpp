#include "rules/match/module_binding.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/lexer.h"
#include "ir/module_calls.h"
#include "rules/match/checks.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

using NodeSet = std::unordered_set<const Node*>;

std::vector<Value*> outputs_of(const Graph& graph, const std::vector<Node*>& nodes,
                               const NodeSet& inside) {
  const auto is_outside = [&](const Node* user) {
    return user->phase == Phase::Forward && !inside.contains(user);
  };
  const auto leaves_forward = [&](int exit) { return graph.exits()[exit].phase == Phase::Forward; };
  std::vector<Value*> outputs;
  for (const Node* node : nodes) {
    std::ranges::copy_if(node->results(), std::back_inserter(outputs), [&](const Value* result) {
      return result != nullptr && (std::ranges::any_of(result->users(), is_outside) ||
                                   std::ranges::any_of(result->exits(), leaves_forward));
    });
  }
  return outputs;
}

// From left to right, if the outputs are written as formulas.
std::vector<Value*> inputs_of(const std::vector<Value*>& outputs, const NodeSet& inside) {
  std::vector<Value*> inputs;
  std::unordered_set<const Value*> seen;
  std::vector<Value*> stack(outputs.rbegin(), outputs.rend());
  while (!stack.empty()) {
    Value* value = stack.back();
    stack.pop_back();
    if (!seen.insert(value).second) continue;
    if (inside.contains(value->producer())) {
      std::ranges::copy(std::views::reverse(value->producer()->operands()),
                        std::back_inserter(stack));
    } else if (value->kind() != Value::Kind::Constant) {
      inputs.push_back(value);
    }
  }
  return inputs;
}

std::string list_values(const std::vector<Value*>& values) {
  const auto spell = [](const Value* value) {
    return fmt::format("{}: {}", value->name(), value->type());
  };
  return fmt::format("({})", fmt::join(values | std::views::transform(spell), ", "));
}

// What `name` is called from inside the module at `path`, if it lies there.
std::optional<std::string> relative_name(const std::string& name, const std::string& path) {
  if (path.empty()) return name;
  return name.starts_with(path + ".") ? std::optional(name.substr(path.size() + 1)) : std::nullopt;
}

// Each argument, followed by its items if it is a list: "pair", "pair.0", "pair.1".
void add_with_items(Keywords& all, const std::string& name, const Arg& arg) {
  all.emplace_back(name, arg);
  if (!arg.is<Arg::List>()) return;
  for (size_t i = 0; const Arg& item : arg.as<Arg::List>())
    add_with_items(all, fmt::format("{}.{}", name, i++), item);
}

class Binder {
 public:
  Binder(const Rule& rule, const ModuleSelection::Region& region,
         const std::function<Value*(Value*)>& current, std::set<std::string>& attributes)
      : rule_(rule),
        call_(*rule.patterns[0]),
        graph_(region.nodes.front()->call().graph()),
        index_(region.module),
        module_(graph_.modules[index_]),
        read_attributes_(attributes),
        site_{.rule = &rule, .bindings = Bindings(rule.variables.size()), .nodes = region.nodes} {
    std::erase_if(site_.nodes, [](const Node* node) {
      return node->is_erased() || node->phase != Phase::Forward;
    });
    const NodeSet inside(site_.nodes.begin(), site_.nodes.end());
    site_.outputs = outputs_of(graph_, site_.nodes, inside);
    inputs_ = inputs_of(site_.outputs, inside);
    for (const auto& [name, arg] : module_.arguments.value_or(Keywords())) {
      bool is_there = true;
      const Arg now = arg.map_values(current);
      now.for_each_value([&](const Value* value) { is_there = is_there && is_in_forward(*value); });
      if (is_there) add_with_items(arguments_, name, now);
    }
  }

  std::variant<Site, Miss> run() {
    std::string reason = object_to_call();
    if (reason.empty()) reason = bind_names();
    if (reason.empty()) reason = bind_positions();
    if (reason.empty()) reason = object_to_leftovers();
    if (!reason.empty()) return Miss{0, reason + "; " + describe_module()};
    if (std::optional<Miss> failed = complete(site_, checks_, true)) return *std::move(failed);
    return std::move(site_);
  }

 private:
  [[nodiscard]] bool replaces() const { return !rule_.replacements.empty(); }

  [[nodiscard]] bool is_inside(int module) const {
    while (module > index_) module = graph_.modules[module].parent;
    return module == index_;
  }

  [[nodiscard]] std::string object_to_call() const {
    if (site_.outputs.empty()) return "the module has no outputs";
    if (!replaces()) return "";
    if (module_.is_partial) return "the graph holds only a part of the module's call";
    for (int other = index_; other < std::ssize(graph_.modules); ++other) {
      if (!graph_.modules[other].has_hooks || !is_inside(other)) continue;
      return fmt::format("{} has a hook or a replaced forward, which the replacement would not run",
                         other == index_ ? "the module" : graph_.modules[other].path);
    }
    return "";
  }

  // The module's name for one of its parameters or buffers.
  [[nodiscard]] std::optional<std::string> state_name(const Value& value) const {
    if (value.kind() != Value::Kind::Input) return std::nullopt;
    const Input& input = graph_.inputs()[value.index()];
    if (input.role == Input::Role::Argument) return std::nullopt;
    return relative_name(input.label, module_.path);
  }

  [[nodiscard]] std::optional<std::string> argument_name(Value* value) const {
    const auto found = std::ranges::find(arguments_, Arg(value), &Keywords::value_type::second);
    return found != arguments_.end() ? std::optional(found->first) : std::nullopt;
  }

  // The inputs that no name has bound, and that are not the module's own; in the formula's order.
  [[nodiscard]] std::vector<Value*> unnamed_inputs() const {
    std::vector<Value*> values = inputs_;
    std::erase_if(values,
                  [&](const Value* value) { return bound_.contains(value) || state_name(*value); });
    return values;
  }

  // A weight that is tied to another module's has only that module's name for it.
  [[nodiscard]] Value* tied_weight() const {
    std::vector<Value*> values = unnamed_inputs();
    const size_t count = values.size();
    std::erase_if(values, [&](Value* value) {
      return value->kind() != Value::Kind::Input || argument_name(value) ||
             graph_.inputs()[value->index()].role == Input::Role::Argument;
    });
    return values.size() == 1 && count > call_.positional_count() ? values[0] : nullptr;
  }

  // Of the module, or with a dotted name of one inside it.
  [[nodiscard]] std::optional<Arg> attribute(const std::string& name) const {
    for (int other = index_; other < std::ssize(graph_.modules); ++other) {
      if (!is_inside(other)) continue;
      const Module& owner = graph_.modules[other];
      for (const auto& [key, value] : owner.attributes) {
        if (relative_name(owner.path.empty() ? key : owner.path + "." + key, module_.path) != name)
          continue;
        read_attributes_.insert(key);
        return value;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::optional<Arg> look_up(const std::string& name) const {
    const auto argument = std::ranges::find(arguments_, name, &Keywords::value_type::first);
    if (argument != arguments_.end()) return argument->second;
    for (Value* input : inputs_) {
      if (state_name(*input) == name) return input;
    }
    if (Value* weight = name == "weight" ? tied_weight() : nullptr) return weight;
    return attribute(name);
  }

  std::string bind(std::string_view name, const Expr& pattern, const std::optional<Arg>& found) {
    const bool is_optional =
        pattern.kind == Expr::Kind::Variable && rule_.variables[pattern.slot].is_optional;
    if (!found && !is_optional) return fmt::format("the module has nothing for '{}'", name);
    checks_.push_back({.parameter = name, .pattern = &pattern, .found = found.value_or(Arg())});
    checks_.back().owner = "the module";
    checks_.back().found.for_each_value([&](const Value* value) { bound_.insert(value); });
    return "";
  }

  std::string bind_names() {
    for (size_t i = 0; const std::string& name : call_.keywords) {
      const Expr& pattern = *call_.operands[call_.positional_count() + i++];
      std::string reason = bind(name, pattern, look_up(name));
      if (reason.empty()) continue;
      return module_.arguments ? reason : reason + ", and the graph does not record its arguments";
    }
    return "";
  }

  std::string bind_positions() {
    std::vector<Value*> values = unnamed_inputs();
    if (values.size() > call_.positional_count() && call_.positional_count() > 0 && replaces())
      return "the module has more inputs than the rule";
    values.resize(call_.positional_count());
    check_against_signature(values);
    for (size_t i = 0; i < values.size(); ++i) {
      const Expr& variable = *call_.operands[i];
      std::string reason =
          bind(variable.name, variable,
               values[i] != nullptr ? std::optional<Arg>(values[i]) : std::nullopt);
      if (!reason.empty()) return reason;
    }
    return "";
  }

  void check_against_signature(const std::vector<Value*>& by_formula) const {
    const bool has_optionals = std::ranges::any_of(
        std::span(call_.operands).first(by_formula.size()),
        [&](const ExprRef& variable) { return rule_.variables[variable->slot].is_optional; });
    Keywords by_signature = arguments_;
    std::erase_if(by_signature, [&](const auto& entry) {
      const auto& [name, arg] = entry;
      if (arg.is_none()) return !has_optionals || std::ranges::count(call_.keywords, name) > 0;
      return !arg.template is<Value*>() || std::ranges::count(call_.keywords, name) > 0;
    });
    std::vector<std::string> formula_names;
    bool differs = false;
    for (size_t i = 0; i < std::min(by_formula.size(), by_signature.size()); ++i) {
      // An argument that the module leaves unused is no order to go by.
      if (by_formula[i] == nullptr) break;
      differs = differs || by_signature[i].second != Arg(by_formula[i]);
      formula_names.push_back(argument_name(by_formula[i]).value_or("..."));
    }
    if (!differs) return;
    by_signature.resize(formula_names.size());
    const auto signature_names = std::views::keys(by_signature);
    fail(
        "{}: rule '{}' takes the arguments of {} by position, but its signature and its formula "
        "have them in different orders\n  help: name them: {} for the signature's order, or {} for "
        "the formula's",
        call_.location, rule_.name, module_.class_name,
        spell_by_name({signature_names.begin(), signature_names.end()}),
        spell_by_name(formula_names));
  }

  [[nodiscard]] std::string spell_by_name(const std::vector<std::string>& names) const {
    std::vector<std::string> parts;
    for (size_t i = 0; const std::string& name : names)
      parts.push_back((is_name(name) ? name : quote(name)) + "=" + call_.operands[i++]->name);
    if (names.size() < call_.operands.size()) parts.emplace_back("...");
    return fmt::format("module({})", fmt::join(parts, ", "));
  }

  // The replacement would compute without a bias, an adapter or a mask that the rule does not know.
  [[nodiscard]] std::string object_to_leftovers() const {
    for (Value* input : replaces() ? inputs_ : std::vector<Value*>()) {
      if (bound_.contains(input)) continue;
      if (const auto name = state_name(*input))
        return fmt::format("the rule does not take the module's '{}'", *name);
      if (const auto name = argument_name(input))
        return fmt::format("the rule does not take the module's argument '{}'", *name);
      return "the module has more inputs than the rule";
    }
    return replaces() ? object_to_repeated_argument() : "";
  }

  // One tensor may be passed under two names, as in block(x, residual=x), and each has its use.
  [[nodiscard]] std::string object_to_repeated_argument() const {
    const auto is_named = [&](const std::string& name) {
      return std::ranges::any_of(call_.keywords, [&](const std::string& keyword) {
        return name == keyword || name.starts_with(keyword + ".");
      });
    };
    for (const auto& [name, arg] : arguments_) {
      if (!arg.is<Value*>() || is_named(name) || std::ranges::count(inputs_, arg.as<Value*>()) == 0)
        continue;
      if (std::ranges::any_of(arguments_, [&](const auto& other) {
            return other.second == arg && is_named(other.first);
          }))
        return fmt::format("the rule does not take the module's argument '{}'", name);
    }
    return "";
  }

  [[nodiscard]] std::string describe_module() const {
    std::vector<std::string> takes;
    std::set<std::string> holds;
    for (Value* input : inputs_) {
      if (const auto name = state_name(*input)) {
        holds.insert(*name);
      } else {
        takes.push_back(
            fmt::format("{}: {}", argument_name(input).value_or(input->name()), input->type()));
      }
    }
    return fmt::format("it takes ({}), holds ({}), and gives {}", fmt::join(takes, ", "),
                       fmt::join(holds, ", "), list_values(site_.outputs));
  }

  const Rule& rule_;
  const Expr& call_;
  const Graph& graph_;
  int index_;
  const Module& module_;
  std::set<std::string>& read_attributes_;
  Site site_;
  std::vector<Value*> inputs_;  // all that its formula reads, from left to right
  Keywords arguments_;
  std::unordered_set<const Value*> bound_;
  std::vector<Check> checks_;
};

}  // namespace

std::variant<Site, Miss> match_region(const Rule& rule, const ModuleSelection::Region& region,
                                      const std::function<Value*(Value*)>& current,
                                      std::set<std::string>& attributes) {
  return Binder(rule, region, current, attributes).run();
}

}  // namespace graphopt::rules
