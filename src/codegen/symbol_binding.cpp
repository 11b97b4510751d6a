#include "codegen/symbol_binding.h"

#include <algorithm>
#include <ranges>

#include "ir/interval.h"
#include "support/format.h"

namespace graphopt {
namespace {

using runtime::Observation;

// Sizes come first: the stride of a dim of size 1 can be anything.
std::vector<std::pair<Observation, Sym>> observations(const Graph& graph) {
  std::vector<std::pair<Observation, Sym>> found;
  for (const Input& input : graph.inputs()) {
    const int index = input.value->index();
    const TensorType& type = input.value->type();
    for (int dim = 0; dim < type.rank(); ++dim) {
      found.emplace_back(Observation{index, Observation::Of::Size, dim}, type.sizes[dim]);
      if (type.sizes[dim] != 1)
        found.emplace_back(Observation{index, Observation::Of::Stride, dim}, type.strides[dim]);
    }
    found.emplace_back(Observation{index, Observation::Of::Offset, 0}, type.offset);
    if (input.integer)
      found.emplace_back(Observation{index, Observation::Of::Value, 0}, *input.integer);
  }
  std::erase_if(found, [](const auto& entry) { return entry.second.is_constant(); });
  std::ranges::stable_partition(
      found, [](const auto& entry) { return entry.first.of == Observation::Of::Size; });
  return found;
}

std::string describe(const Graph& graph, const Observation& observation) {
  const std::string& label = graph.inputs()[observation.input].label;
  if (observation.of == Observation::Of::Value) return fmt::format("input '{}'", label);
  if (observation.of == Observation::Of::Offset)
    return fmt::format("the storage offset of input '{}'", label);
  return fmt::format("{} {} of input '{}'",
                     observation.of == Observation::Of::Size ? "size" : "stride", observation.dim,
                     label);
}

std::vector<Binding> bind_symbols(const Graph& graph) {
  std::vector<Binding> bindings;
  const auto unknowns = [&](const Sym& value) {
    Shape found;
    for (const Sym& symbol : graph.symbols) {
      if (value.contains(*symbol.atom()) &&
          std::ranges::count(bindings, symbol, &Binding::symbol) == 0)
        found.push_back(symbol);
    }
    return found;
  };
  const auto candidates = observations(graph);
  for (bool progress = true; progress;) {
    progress = false;
    for (const auto& [observation, value] : candidates) {
      const Shape missing = unknowns(value);
      const auto form = missing.size() == 1 ? as_linear(value, *missing[0].atom()) : std::nullopt;
      if (!form || !unknowns(form->slope).empty() || !unknowns(form->rest).empty()) continue;
      bindings.push_back({missing[0], observation, *form});
      progress = true;
    }
  }
  return bindings;
}

}  // namespace

SymbolBindings::SymbolBindings(const Graph& graph, const std::vector<Launch>& launches)
    : early(bind_symbols(graph)) {
  const auto check_range = [&](const Sym& symbol, const std::string& source) {
    const Interval bounds = symbol.bounds();
    const auto check = [&](Condition condition, const char* relation, int64_t bound) {
      if (is_infinite(bound)) return;
      checks.push_back({std::move(condition), fmt::format("{}, from {}, must be {} {}", symbol,
                                                          source, relation, bound)});
    };
    check(less_equal(bounds.min, symbol), "at least", bounds.min);
    if (bounds.min == 2) checks.back().message += ", since the model may behave differently at 1";
    check(less_equal(symbol, bounds.max), "at most", bounds.max);
  };
  for (const Binding& binding : early)
    check_range(binding.symbol, describe(graph, binding.observation));
  for (int launch = 0; launch < std::ssize(launches); ++launch) {
    const auto* call = std::get_if<RoutineCall>(&launches[launch].work);
    if (call == nullptr || !call->is<BindSize>()) continue;
    const auto& [value, symbol, limit] = std::get<BindSize>(call->description);
    if (std::ranges::count(early, symbol, &Binding::symbol) +
            std::ranges::count(late, symbol, &LateBinding::symbol) >
        0)
      fail("the symbol '{}' is bound twice", symbol);
    late.push_back({symbol, limit, launch});
    if (!limit && !is_infinite(symbol.bounds().max)) late.back().limit = symbol.bounds().max;
    check_range(symbol, "the data");
  }
  for (const auto& [condition, reason] : graph.guards())
    checks.push_back({condition, fmt::format("{}: {} must hold", reason, condition)});
}

size_t SymbolBindings::position_of(const Atom& symbol) const {
  const auto is_it = [&](const auto& binding) { return *binding.symbol.atom() == symbol; };
  if (const auto found = std::ranges::find_if(early, is_it); found != early.end())
    return found - early.begin();
  const auto found = std::ranges::find_if(late, is_it);
  if (found == late.end())
    fail("no input's sizes, strides or value determine the symbol '{}'", symbol.name);
  return early.size() + (found - late.begin());
}

size_t SymbolBindings::stage_of(const Condition& condition) const {
  size_t known = early.size();
  condition.visit([&](const Atom& atom) {
    if (atom.kind == Atom::Kind::Symbol) known = std::max(known, position_of(atom) + 1);
  });
  return known - early.size();
}

Sym SymbolBindings::room_for(const Sym& bytes) {
  Sym room = bytes;
  for (const LateBinding& binding : std::views::reverse(late)) {
    const Atom& symbol = *binding.symbol.atom();
    if (!room.contains(symbol)) continue;
    if (!binding.limit) {
      fail<UnsupportedError>(
          "the size '{}' comes from the data, and has no upper bound\n  help: give it one, as in "
          "torch._check(n <= 1024)",
          symbol.name);
    }
    const auto at = [&](const Sym& value) {
      return room.substitute(
          [&](const Atom& atom) { return atom == symbol ? std::optional(value) : std::nullopt; });
    };
    room = max(at(*binding.limit), at(std::max<int64_t>(symbol.bounds.min, 0)));
  }
  if (const Condition fits = less_equal(bytes, room);
      room != bytes && std::ranges::count(checks, fits, &RuntimeCheck::condition) == 0)
    checks.push_back(
        {fits, fmt::format("{} bytes must fit the {} that were planned", bytes, room)});
  return room;
}

}  // namespace graphopt
