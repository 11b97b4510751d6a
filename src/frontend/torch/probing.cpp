#include "frontend/torch/probing.h"

#include <algorithm>
#include <map>

#include "frontend/substitution.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

using Assignment = std::map<std::string, int64_t>;

struct Trial {
  Sym::Substitution values;
  Types types;
};

// The examples; then sizes that all differ; then those in the opposite order, which exposes a
// minimum or a maximum.
std::vector<Assignment> assignments(const Shape& sizes) {
  Assignment examples;
  int64_t largest = 2;
  for (const Sym& size : sizes) {
    size.visit([&](const Atom& atom) {
      if (atom.kind != Atom::Kind::Symbol) return;
      examples[atom.name] = atom.example;
      largest = std::max(largest, atom.example);
    });
  }
  if (examples.empty()) return {examples};
  std::vector<Assignment> all(3, examples);
  for (int64_t place = 0; const auto& [name, example] : examples) {
    all[1][name] = std::max(example + 1, std::min<int64_t>(largest, 16) + 1 + place);
    all[2][name] =
        std::max(example + 2, std::min<int64_t>(largest, 16) + 2 * std::ssize(examples) - place);
    ++place;
  }
  return all;
}

Trial run(const Call& call, const Assignment& assignment, const Probe& probe) {
  Trial trial{[assignment](const Atom& atom) {
    return assignment.contains(atom.name) ? assignment.at(atom.name) : atom.example;
  }};
  Graph scratch({std::shared_ptr<OpTable>(), &call.graph().ops()});
  std::vector<Arg> args;
  for (const Arg& arg : call.args()) {
    args.push_back(substituted(arg, trial.values).map_values([&](const Value* value) {
      return scratch.add_input(value->name(), substituted(value->type(), trial.values));
    }));
  }
  trial.types = probe({scratch, call.op(), args});
  return trial;
}

void add_sizes(const Arg& arg, Shape& sizes) {
  if (arg.is<Sym>()) sizes.push_back(arg.as<Sym>());
  if (arg.is<Value*>())
    std::ranges::copy(arg.as<Value*>()->type().sizes, std::back_inserter(sizes));
  if (!arg.is<Arg::List>()) return;
  for (const Arg& element : arg.as<Arg::List>()) add_sizes(element, sizes);
}

}  // namespace

Types types_by_probing(const Call& call, const Probe& probe) {
  Shape candidates;
  for (const Arg& arg : call.args()) add_sizes(arg, candidates);
  std::vector<Trial> trials;
  for (const Assignment& assignment : assignments(candidates))
    trials.push_back(run(call, assignment, probe));

  Types types = trials[0].types;
  for (size_t result = 0; result < types.size() && trials.size() > 1; ++result) {
    if (!types[result]) continue;
    Shape sizes = types[result]->sizes;
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      const auto fits = [&](const Sym& size) {
        return std::ranges::all_of(trials, [&](const Trial& trial) {
          const bool is_alike = trial.types.size() == types.size() && trial.types[result] &&
                                trial.types[result]->sizes.size() == sizes.size();
          return is_alike && size.substitute(trial.values) == trial.types[result]->sizes[dim];
        });
      };
      if (fits(sizes[dim])) continue;
      const auto found = std::ranges::find_if(candidates, fits);
      if (found == candidates.end())
        fail<UnsupportedError>("it needs fixed sizes\n  help: fix them with --shape");
      sizes[dim] = *found;
    }
    types[result] = dense_type(types[result]->dtype, sizes,
                               memory_order(types[result]->sizes, types[result]->strides));
  }
  return types;
}

}  // namespace graphopt::readers
