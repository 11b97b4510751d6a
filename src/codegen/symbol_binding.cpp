#include "codegen/symbol_binding.h"

#include <algorithm>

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

}  // namespace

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

std::vector<RuntimeCheck> runtime_checks(const Graph& graph, const std::vector<Binding>& bindings) {
  std::vector<RuntimeCheck> checks;
  for (const auto& [symbol, observation, form] : bindings) {
    const Interval bounds = symbol.bounds();
    const auto check = [&](Condition condition, const char* relation, int64_t bound) {
      if (is_infinite(bound)) return;
      checks.push_back(
          {std::move(condition), fmt::format("{}, from {}, must be {} {}", symbol,
                                             describe(graph, observation), relation, bound)});
    };
    check(less_equal(bounds.min, symbol), "at least", bounds.min);
    check(less_equal(symbol, bounds.max), "at most", bounds.max);
  }
  for (const auto& [condition, reason] : graph.guards()) {
    checks.push_back({condition, fmt::format("{}: {} must hold", reason, condition)});
  }
  return checks;
}

}  // namespace graphopt
