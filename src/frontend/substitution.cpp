#include "frontend/substitution.h"

#include <algorithm>

#include "graphopt/builder.h"
#include "support/format.h"

namespace graphopt {
namespace {

class Substituter {
 public:
  Substituter(const Graph& from, Graph& to, const Sym::Substitution& values,
              const std::shared_ptr<OpTable>& ops)
      : from_(from), to_(to), values_(values), ops_(ops), copies_(from.value_count()) {}

  void run() {
    for (const auto& [condition, reason] : from_.guards()) {
      const Condition changed = condition.substitute(values_);
      if (!changed.example()) fail("{}: it needs {}, but {} is false", reason, condition, changed);
      to_.require(changed, reason);
    }
    for (Input input : from_.inputs()) {
      const Value* old = input.value;
      if (input.integer) input.integer = input.integer->substitute(values_);
      copies_[old->id()] = to_.add_input(old->name(), type(old->type()), std::move(input));
    }
    for (const auto& [old, output] : from_.tangents())
      copies_[old->id()] = to_.add_tangent(old->name(), type(old->type()), output);
    for (const auto& [old, bytes] : from_.constants())
      copies_[old->id()] = to_.add_constant(old->name(), old->type(), *bytes);
    for (const Node* node : from_.nodes())
      in_context([&] { return describe(*node); }, [&] { copy(*node); });
    for (Exit exit : from_.exits()) {
      exit.value = copies_[exit.value->id()];
      to_.add_exit(exit);
    }
    to_.map_module_arguments([&](Value* value) { return copies_[value->id()]; });
    for (Module& module : to_.modules) {
      if (!module.arguments) continue;
      for (auto& [name, given] : *module.arguments) given = substituted(given, values_);
    }
  }

 private:
  [[nodiscard]] TensorType type(const TensorType& old) const { return substituted(old, values_); }

  [[nodiscard]] Arg arg(const Arg& old) const {
    return substituted(old, values_).map_values([&](Value* value) { return copies_[value->id()]; });
  }

  [[nodiscard]] Subgraph subgraph(const Subgraph& inner) const {
    std::vector<Sym> symbols = to_.symbols;
    std::ranges::copy_if(inner->symbols, std::back_inserter(symbols), [&](const Sym& symbol) {
      return std::ranges::count(from_.symbols, symbol) == 0;
    });
    return substitute_symbols(*inner, std::move(symbols), values_, {}, ops_);
  }

  void copy(const Node& node) {
    std::vector<Arg> args;
    for (const Arg& old : node.args())
      args.push_back(old.is<Subgraph>() ? subgraph(old.as<Subgraph>()) : arg(old));
    Types types = node.result_types();
    for (auto& result : types) {
      if (result) result = type(*result);
    }
    Node* twin = add_recorded(to_, node.op(), std::move(args), types, node.phase).first;
    twin->origin = node.origin;
    for (const Value* result : node.results()) {
      if (result == nullptr) continue;
      copies_[result->id()] = twin->result(result->index());
      copies_[result->id()]->set_name(result->name());
    }
  }

  const Graph& from_;
  Graph& to_;
  const Sym::Substitution& values_;
  const std::shared_ptr<OpTable>& ops_;
  std::vector<Value*> copies_;
};

}  // namespace

std::unique_ptr<Graph> substitute_symbols(const Graph& graph, std::vector<Sym> symbols,
                                          const Sym::Substitution& values,
                                          const std::vector<Guard>& guards,
                                          const std::shared_ptr<OpTable>& ops) {
  auto result = std::make_unique<Graph>(ops);
  static_cast<Declarations&>(*result) = graph;
  result->symbols = std::move(symbols);
  result->opset.clear();  // Other sizes may call for other choices.
  for (const auto& [condition, reason] : guards) result->require(condition, reason);
  Substituter(graph, *result, values, ops).run();
  verify(*result);
  return result;
}

void copy_graph(const Graph& from, Graph& to) {
  static_cast<Declarations&>(to) = from;
  const Sym::Substitution same = [](const Atom& /*atom*/) { return std::nullopt; };
  const std::shared_ptr<OpTable> ops(std::shared_ptr<OpTable>(), &to.ops());
  Substituter(from, to, same, ops).run();
}

bool is_late(const Graph& graph, const Atom& symbol) {
  return std::ranges::any_of(graph.nodes(), [&](const Node* node) {
    return node->op().name() == "graphopt.bind_size.default" &&
           node->call().sym("size").contains(symbol);
  });
}

}  // namespace graphopt
