#include "frontend/specialization.h"

#include <algorithm>
#include <map>

#include "frontend/shape_hints.h"
#include "frontend/substitution.h"
#include "ir/interval.h"
#include "rules/rewrite/retyping.h"
#include "support/format.h"

namespace graphopt {
namespace {

Shape sizes_of(const Input& input) {
  return input.integer ? Shape{*input.integer} : input.value->type().sizes;
}

// value == slope * symbol + rest
struct Affine {
  const Atom* symbol;
  int64_t slope;
  Sym rest;
};

std::optional<Affine> solve_for(const Sym& value, const Atom& symbol) {
  const auto linear = as_linear(value, symbol);
  if (!linear || !linear->slope.is_constant() || linear->slope == 0 ||
      linear->rest.contains(symbol))
    return std::nullopt;
  return Affine{&symbol, linear->slope.constant_term(), linear->rest};
}

// Finds what each of the graph's symbols becomes.
class Solver {
 public:
  explicit Solver(const Graph& graph) : graph_(graph) {}

  void match(const Input& input, const ShapeHint& hint) {
    const Shape sizes = sizes_of(input);
    const TensorType& type = input.value->type();
    if (sizes.size() != hint.sizes.size())
      fail("'{}' is {}, which has {} sizes", input.label, type, sizes.size());
    if (hint.dtype.value_or(type.dtype) != type.dtype) {
      fail("'{}' was captured as {}\n  help: capture the model again for another dtype",
           input.label, type);
    }
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const std::string place = fmt::format("dim {} of '{}'", dim, input.label);
      if (sizes[dim].is_constant() &&
          (!hint.sizes[dim].name.empty() || hint.sizes[dim].value != sizes[dim].constant_term())) {
        fail("{} was fixed at {}\n  help: capture the model again with that size dynamic", place,
             sizes[dim]);
      }
      const Sym wanted = size_for(hint.sizes[dim], sizes[dim]);
      if (const auto affine = lone_unknown(sizes[dim])) assign(*affine, wanted);
      demands_.push_back({sizes[dim], wanted, place});
    }
  }

  // The symbols that guards tie to the assigned ones.
  void follow_guards() {
    for (size_t known = 0; std::exchange(known, values_.size()) != values_.size();) {
      for (const auto& [condition, reason] : graph_.guards()) {
        const Sym difference = condition.lhs - condition.rhs;
        const auto affine = lone_unknown(difference);
        if (condition.kind == Condition::Kind::Equal && affine && !affine->rest.is_constant())
          assign(*affine, 0);
      }
    }
  }

  [[nodiscard]] Sym::Substitution substitution() const {
    return [this](const Atom& atom) {
      const auto found = values_.find(atom.name);
      return found != values_.end() ? std::optional(found->second) : std::nullopt;
    };
  }

  [[nodiscard]] std::vector<Sym> symbols() const {
    std::vector<Sym> all = named_;
    for (const Sym& symbol : graph_.symbols) {
      if (values_.contains(symbol.atom()->name)) continue;
      if (find_named(symbol.atom()->name) != nullptr)
        fail("the graph has another size named '{}'", symbol);
      all.push_back(symbol);
    }
    return all;
  }

  // What the new sizes must satisfy, apart from the graph's own guards.
  [[nodiscard]] std::vector<Guard> guards() const {
    std::vector<Guard> all;
    for (const auto& [recorded, wanted, place] : demands_) {
      all.push_back({equal(recorded.substitute(substitution()), wanted),
                     fmt::format("{} was captured as {}", place, recorded)});
    }
    for (const Sym& symbol : graph_.symbols) {
      const Sym value = symbol.substitute(substitution());
      const auto [low, high] = symbol.bounds();
      const auto reason = [&](const char* relation, int64_t bound) {
        return fmt::format("the model was captured for {} {} {}", place_of(symbol), relation,
                           bound);
      };
      if (!is_infinite(low)) all.push_back({less_equal(low, value), reason("at least", low)});
      if (!is_infinite(high)) all.push_back({less_equal(value, high), reason("at most", high)});
    }
    return all;
  }

 private:
  struct Demand {
    Sym recorded;
    Sym wanted;
    std::string place;
  };

  [[nodiscard]] std::string place_of(const Sym& symbol) const {
    const auto found = std::ranges::find(demands_, symbol, &Demand::recorded);
    return found != demands_.end() ? found->place + " to be" : to_string(symbol) + " to be";
  }

  [[nodiscard]] const Sym* find_named(const std::string& name) const {
    const auto found =
        std::ranges::find(named_, name, [](const Sym& symbol) { return symbol.atom()->name; });
    return found != named_.end() ? &*found : nullptr;
  }

  Sym size_for(const ShapeHint::Size& size, const Sym& recorded) {
    if (size.name.empty()) return size.value.value();
    if (const Sym* known = find_named(size.name)) return *known;
    const int64_t example = size.value.value_or(recorded.substitute(substitution()).example());
    const Interval bounds = recorded.bounds();
    if (example < bounds.min || example > bounds.max)
      fail("the model was not captured for {} to be {}", size.name, example);
    return named_.emplace_back(Sym::symbol(size.name, bounds, example));
  }

  // Nothing unless exactly one of its symbols has no value yet, and can be solved for.
  [[nodiscard]] std::optional<Affine> lone_unknown(const Sym& value) const {
    std::map<std::string, const Atom*> unknown;
    value.visit([&](const Atom& atom) {
      if (atom.kind == Atom::Kind::Symbol && !values_.contains(atom.name))
        unknown.emplace(atom.name, &atom);
    });
    if (unknown.size() != 1 || is_late(graph_, *unknown.begin()->second)) return std::nullopt;
    return solve_for(value, *unknown.begin()->second);
  }

  void assign(const Affine& affine, const Sym& wanted) {
    values_[affine.symbol->name] =
        floordiv(wanted - affine.rest.substitute(substitution()), affine.slope);
  }

  const Graph& graph_;
  std::map<std::string, Sym> values_;
  std::vector<Sym> named_;
  std::vector<Demand> demands_;
};

// A node that finds elements by strides of its own, as a write through a view does.
struct StridedUse {
  const Node* node;
  const Value* operand;
  Shape strides;
};

std::vector<StridedUse> strided_uses(const Graph& graph) {
  std::vector<StridedUse> uses;
  for (const Node* node : graph.nodes()) {
    if (!node->op().traits.addresses_storage) continue;
    const Value* operand = node->call().value("self");
    uses.push_back({node, operand, operand->type().strides});
  }
  return uses;
}

void lay_out(Graph& graph, const Input& input, const DimOrder& order) {
  const TensorType before = input.value->type();
  if (input.integer || is_dense(before, order)) return;
  if (input.weight) fail("'{}' is a stored weight, whose layout is fixed", input.label);
  TensorType type = dense_type(before.dtype, before.sizes, order);
  type.device = before.device;
  const std::vector<StridedUse> uses = strided_uses(graph);
  rules::Retyper retyper(graph);
  input.value->set_type(type);
  retyper.changed(*input.value, before,
                  std::make_shared<const rules::Cause>("--shape", input.label, input.value));
  retyper.check();
  for (const auto& [node, operand, strides] : uses) {
    if (same_strides(operand->type().sizes, operand->type().strides, strides)) continue;
    fail<UnsupportedError>(
        "{} depends on how a tensor lies in memory, which this layout changes\n  help: capture "
        "the model again, with '{}' in that layout",
        describe(*node), input.label);
  }
  for (int exit = 0; exit < std::ssize(graph.exits()); ++exit) {
    const Exit& output = graph.exits()[exit];
    if (output.kind == Exit::Kind::Output && output.input == input.value->index() &&
        output.value->base()->kind() != Value::Kind::Input)
      fail("an output is a view of '{}', which that layout does not allow", input.label);
  }
}

}  // namespace

std::unique_ptr<Graph> specialize(const Graph& graph, const std::vector<ShapeHint>& hints,
                                  const std::shared_ptr<OpTable>& ops) {
  std::vector<std::string> labels;
  std::vector<size_t> arguments;
  for (const Input& input : graph.inputs()) {
    if (input.role == Input::Role::Argument) arguments.push_back(labels.size());
    labels.push_back(input.label);
  }
  const std::vector<const ShapeHint*> assigned = assign_hints(hints, labels, arguments);
  const auto for_each_hint = [&](const auto& action) {
    for (size_t input = 0; input < assigned.size(); ++input) {
      if (assigned[input] == nullptr) continue;
      in_context([&] { return "--shape " + to_string(*assigned[input]); },
                 [&] { action(input, *assigned[input]); });
    }
  };

  Solver solver(graph);
  for_each_hint(
      [&](size_t input, const ShapeHint& hint) { solver.match(graph.inputs()[input], hint); });
  solver.follow_guards();
  std::unique_ptr<Graph> result =
      in_context([] { return "the sizes from --shape do not fit"; },
                 [&] {
                   return substitute_symbols(graph, solver.symbols(), solver.substitution(),
                                             solver.guards(), ops);
                 });
  for_each_hint([&](size_t input, const ShapeHint& hint) {
    if (hint.order) lay_out(*result, result->inputs()[input], *hint.order);
  });
  return result;
}

}  // namespace graphopt
