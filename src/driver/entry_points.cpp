#include "driver/entry_points.h"

#include <algorithm>
#include <map>

#include "format/json_text.h"
#include "format/optimizer.h"
#include "runtime/program.h"
#include "support/format.h"

namespace graphopt {
namespace {

void add_written_labels(const Graph& graph, std::set<std::string>& labels) {
  for (const Exit& mutation : graph.exits(Exit::Kind::Mutation)) {
    const Input& input = graph.inputs()[mutation.input];
    if (input.role != Input::Role::Argument) labels.insert(input.label);
  }
}

// The entry in a graph's metadata that the keys lead to; or null.
Json noted(const Graph& graph, std::initializer_list<const char*> keys) {
  Json entry = Json::parse(graph.metadata, nullptr, false);
  for (const char* key : keys) entry = entry.is_object() ? entry.value(key, Json()) : Json();
  return entry;
}

// A .pt2 file may know a tied weight by any of its names, and export knows it by the first.
void follow_ties(const std::vector<EntryPoint>& entries) {
  std::map<std::string, std::string> first_names;
  for (const EntryPoint& entry : entries) {
    const Json ties = noted(*entry.graph, {"python", "model", "ties"});
    for (const auto& tie : ties.items()) {
      if (tie.value().is_string()) first_names.emplace(tie.key(), tie.value());
    }
  }
  for (const EntryPoint& entry : entries) {
    for (int i = 0; i < std::ssize(entry.graph->inputs()); ++i) {
      const Input& input = entry.graph->inputs()[i];
      const auto first = first_names.find(input.label);
      if (input.role == Input::Role::Argument || first == first_names.end()) continue;
      entry.graph->set_label(i, first->second);
      for (Graph* other : entry.cases) other->set_label(i, first->second);
    }
  }
}

void check_same(const EntryPoint& first, const Input& a, const EntryPoint& second, const Input& b) {
  if (a.label == runtime::kLearningRates && &first != &second &&
      noted(*first.graph, {"optimizer"}) != noted(*second.graph, {"optimizer"})) {
    fail<UnsupportedError>(
        "'{}' and '{}' have different optimizers, but a library has the state of one\n  help: give "
        "each step a library, or train both with one optimizer of several groups",
        first.name, second.name);
  }
  const TensorType& x = a.value->type();
  const TensorType& y = b.value->type();
  if (x.dtype != y.dtype || x.sizes != y.sizes || !same_strides(x.sizes, x.strides, y.strides)) {
    fail("'{}' is {} in '{}', but {} in '{}'\n  help: entry points share what has the same name",
         a.label, x, first.name, y, second.name);
  }
  if (a.weight && b.weight && a.weight != b.weight && *a.weight != *b.weight) {
    fail(
        "'{}' has different values in '{}' and '{}'\n  help: entry points share what has the same "
        "name, so export all of them from the model in one state, or only one with its weights",
        a.label, first.name, second.name);
  }
}

}  // namespace

void share_weights(const std::vector<EntryPoint>& entries) {
  if (entries.size() < 2) return;
  follow_ties(entries);
  // For each label, its first input that has a stored value; or its first.
  std::map<std::string, std::pair<const EntryPoint*, const Input*>> owners;
  for (const EntryPoint& entry : entries) {
    for (const Input& input : entry.graph->inputs()) {
      if (input.role == Input::Role::Argument) continue;
      auto& owner = owners.try_emplace(input.label, &entry, &input).first->second;
      check_same(*owner.first, *owner.second, entry, input);
      if (!owner.second->weight && input.weight) owner = {&entry, &input};
    }
  }
  for (const EntryPoint& entry : entries) {
    for (int i = 0; i < std::ssize(entry.graph->inputs()); ++i) {
      const Input& input = entry.graph->inputs()[i];
      if (input.role == Input::Role::Argument) continue;
      const auto weight = owners.at(input.label).second->weight;
      if (!weight) continue;
      entry.graph->set_weight(i, weight);
      for (Graph* other : entry.cases) other->set_weight(i, weight);
    }
  }
}

bool reads_others_state(const EntryPoint& entry, const std::vector<EntryPoint>& entries) {
  std::set<std::string> own;
  std::set<std::string> others;
  for (const EntryPoint& each : entries) {
    if (&each != &entry && has_optimizer(*each.graph)) return true;
    add_written_labels(*each.graph, &each == &entry ? own : others);
  }
  return std::ranges::any_of(entry.graph->inputs(), [&](const Input& input) {
    return others.contains(input.label) && !own.contains(input.label);
  });
}

std::set<std::string> state_labels(const std::vector<EntryPoint>& entries) {
  std::set<std::string> labels = {runtime::kLearningRates};
  for (const EntryPoint& entry : entries) {
    add_written_labels(*entry.graph, labels);
    for (const Graph* other : entry.cases) add_written_labels(*other, labels);
  }
  for (const EntryPoint& entry : entries) {
    for (const Json& viewed : noted(*entry.graph, {"viewed_by_constants"})) {
      if (!viewed.is_string() || !labels.contains(viewed)) continue;
      fail<UnsupportedError>(
          "'{}' reads a tensor that shares memory with '{}', and would miss the library's writes "
          "to that\n  help: take the view inside the model's call, not ahead of it",
          entry.name, viewed.get<std::string>());
    }
  }
  return labels;
}

std::vector<Input> all_inputs(const std::vector<EntryPoint>& entries) {
  std::vector<Input> inputs;
  for (const EntryPoint& entry : entries)
    std::ranges::copy(entry.graph->inputs(), std::back_inserter(inputs));
  return inputs;
}

std::unique_ptr<Graph> gather_weights(const std::vector<EntryPoint>& entries) {
  auto weights = std::make_unique<Graph>(entries.front().graph->shared_ops());
  std::set<std::string> labels;
  for (Input input : all_inputs(entries)) {
    if (!input.weight || !labels.insert(input.label).second) continue;
    input.aliases = -1;
    weights->add_input(input.value->name(), input.value->type(), input);
  }
  return weights;
}

}  // namespace graphopt
