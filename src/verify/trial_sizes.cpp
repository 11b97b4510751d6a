#include "verify/trial_sizes.h"

#include <algorithm>
#include <map>

#include "frontend/substitution.h"
#include "loops/access.h"
#include "support/format.h"

namespace graphopt {
namespace {

using Assignment = std::map<std::string, int64_t>;
// A symbol's new value, from its example and its place among the symbols.
using Move = int64_t (*)(int64_t example, int64_t place);

// The first move parts sizes that are equal by chance. The later ones suit guards on divisibility.
const std::vector<Move> kLarger = {[](int64_t x, int64_t place) { return x + 1 + place; },
                                   [](int64_t x, int64_t) { return x + 1; },
                                   [](int64_t x, int64_t) { return x + 2; },
                                   [](int64_t x, int64_t) { return x + 3; },
                                   [](int64_t x, int64_t) { return x + 8; },
                                   [](int64_t x, int64_t) { return x + 32; },
                                   [](int64_t x, int64_t) { return 2 * x; }};
const std::vector<Move> kSmaller = {
    [](int64_t x, int64_t) { return x / 2; }, [](int64_t x, int64_t) { return x - 1; },
    [](int64_t x, int64_t) { return x - 2; }, [](int64_t x, int64_t) { return x - 8; }};
const std::vector<Move> kSmallest = {[](int64_t, int64_t) -> int64_t { return 1; }};

Sym::Substitution substitution(const Assignment& assignment) {
  return [&assignment](const Atom& atom) -> std::optional<Sym> {
    if (!assignment.contains(atom.name)) return std::nullopt;
    return assignment.at(atom.name);
  };
}

bool is_allowed(const Graph& graph, const Assignment& assignment) try {
  const Sym::Substitution values = substitution(assignment);
  const auto holds = [&](const Guard& guard) {
    return guard.condition.substitute(values).example();
  };
  // Strides can be symbols too, and must keep up with the sizes.
  const auto stays_apart = [&](const Input& input) {
    const TensorType& type = input.value->type();
    return may_overlap(type) || !may_overlap(substituted(type, values));
  };
  return std::ranges::all_of(graph.guards(), holds) &&
         std::ranges::all_of(graph.inputs(), stays_apart);
} catch (const InputError&) {
  return false;  // such as a division by zero
}

// Moves all symbols at once, which suits guards that tie them, and then each that is left alone.
Assignment moved(const Graph& graph, const std::vector<Sym>& symbols, const Assignment& examples,
                 const std::vector<Move>& moves) {
  Assignment assignment = examples;
  const auto move_range = [&](size_t first, size_t end) {
    for (const Move move : moves) {
      Assignment next = assignment;
      for (size_t i = first; i < end; ++i) {
        const Atom& symbol = *symbols[i].atom();
        const int64_t wanted = std::max<int64_t>(move(symbol.example, static_cast<int64_t>(i)), 1);
        next[symbol.name] = std::clamp(wanted, symbol.bounds.min, symbol.bounds.max);
      }
      if (next == assignment || !is_allowed(graph, next)) continue;
      assignment = std::move(next);
      return;
    }
  };
  move_range(0, symbols.size());
  for (size_t i = 0; i < symbols.size(); ++i) {
    if (assignment.at(symbols[i].atom()->name) == symbols[i].example()) move_range(i, i + 1);
  }
  return assignment;
}

}  // namespace

void for_other_sizes(const Graph& graph,
                     const std::function<void(const Graph&, const std::string& sizes)>& visit) {
  std::vector<Sym> given;
  std::vector<Sym> late;
  Assignment examples;
  for (const Sym& symbol : graph.symbols)
    (is_late(graph, *symbol.atom()) ? late : given).push_back(symbol);
  for (const Sym& symbol : given) examples[symbol.atom()->name] = symbol.example();
  std::vector<Assignment> tried = {examples};
  for (const std::vector<Move>* moves : {&kLarger, &kSmaller, &kSmallest}) {
    const Assignment assignment = moved(graph, given, examples, *moves);
    if (std::ranges::count(tried, assignment) > 0) continue;
    tried.push_back(assignment);
    std::unique_ptr<Graph> resized;
    try {
      resized = substitute_symbols(graph, late, substitution(assignment), {},
                                   {std::shared_ptr<OpTable>(), &graph.ops()});
    } catch (const InputError&) {
      continue;  // An op does not take these sizes, as a window larger than its image.
    }
    std::vector<std::string> parts;
    for (const auto& [name, value] : assignment)
      parts.push_back(fmt::format("{} = {}", name, value));
    visit(*resized, fmt::format("{}", fmt::join(parts, ", ")));
  }
}

}  // namespace graphopt
