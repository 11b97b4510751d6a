#include "report/description.h"

#include "format/json_text.h"
#include "graphopt/abi.h"
#include "graphopt/json.h"
#include "ir/interval.h"
#include "ir/value_names.h"
#include "support/elf.h"
#include "support/files.h"
#include "support/format.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

Json describe_inputs(const Graph& graph) {
  Json inputs = Json::array();
  for (const Input& input : graph.inputs()) {
    const std::string type =
        input.integer ? fmt::format("int({})", *input.integer) : to_string(input.value->type());
    inputs.push_back({{"name", input.label}, {"type", type}, {"role", to_string(input.role)}});
    if (input.weight) inputs.back()["stored"] = true;
  }
  for (const Exit& exit : graph.exits()) {
    if (exit.kind != Exit::Kind::Output)
      inputs[exit.input][exit.kind == Exit::Kind::Gradient ? "has_gradient" : "updated"] = true;
  }
  return inputs;
}

std::string describe_arguments(const Graph& graph) {
  std::vector<std::string> arguments;
  for (const Input& input : graph.inputs()) {
    if (input.role == Input::Role::Argument)
      arguments.push_back(fmt::format("{}: {}", input.label, input.value->type()));
  }
  return fmt::format("{}", fmt::join(arguments, ", "));
}

Json describe_guards(const Graph& graph) {
  Json guards = Json::array();
  for (const Sym& symbol : graph.symbols) {
    const auto [low, high] = symbol.bounds();
    if (!is_infinite(low)) guards.push_back(fmt::format("{} >= {}", symbol, low));
    if (!is_infinite(high)) guards.push_back(fmt::format("{} <= {}", symbol, high));
  }
  for (const Guard& guard : graph.guards()) guards.push_back(to_string(guard.condition));
  return guards;
}

}  // namespace

Json describe_graph(const Graph& graph, const Report& report) {
  Json outputs = Json::array();
  for (const Exit& output : graph.exits(Exit::Kind::Output))
    outputs.push_back({{"type", to_string(output.value->type())}});
  Json saved = Json::array();
  const std::vector<std::string> names = unique_value_names(graph);
  for (const Value* value : graph.saved()) {
    if (value->kind() == Value::Kind::Input) continue;
    saved.push_back({{"name", names[value->id()]},
                     {"type", to_string(value->type())},
                     {"bytes", value->type().bytes().example()}});
  }
  Json fallbacks = Json::array();
  for (const auto* ops : {&report.fallbacks, &report.native_ops, &report.custom_ops}) {
    for (const auto& [name, count] : *ops) fallbacks.push_back(name);
  }
  return {{"compiler", version()},
          {"format", kFormatVersion},
          {"torch", torch_version()},
          {"inputs", describe_inputs(graph)},
          {"outputs", std::move(outputs)},
          {"has_backward", graph.has_backward},
          {"saved", std::move(saved)},
          {"guards", describe_guards(graph)},
          {"fallbacks", std::move(fallbacks)}};
}

Json describe_entry_point(const std::string& name, const Graph& graph,
                          const std::vector<Graph*>& cases, const CompileOptions& options,
                          const Report& report) {
  Json description = describe_graph(graph, report);
  description.erase("format");
  description["name"] = name;
  for (const Graph* other : cases) description["cases"].push_back(describe_arguments(*other));
  description["abi"] = GRAPHOPT_ABI_HAS_INSTANCES;
  description["target"] = options.target->name;
  description["device"] = targets::backend_of(*options.target);
  description["arch"] = options.arch;
  if (Json metadata = Json::parse(graph.metadata, nullptr, false); !metadata.is_discarded())
    description["metadata"] = std::move(metadata);
  return description;
}

Json describe_library(std::vector<Json> entry_points, bool has_weights_beside) {
  Json description = std::move(entry_points.front());
  for (size_t i = 1; i < entry_points.size(); ++i) {
    entry_points[i].erase("metadata");
    description["more_entries"].push_back(std::move(entry_points[i]));
  }
  if (has_weights_beside) description["weights_beside"] = true;
  return description;
}

std::string to_ascii(const Json& description) {
  return description.dump(-1, ' ', true, Json::error_handler_t::replace);
}

Json description_in(std::string_view library) {
  const auto text =
      library.starts_with(kElfMagic) ? elf::section(library, kDescriptionSection) : std::nullopt;
  if (!text) fail("it is not a library that graphopt compiled");
  return parse_document(text->substr(0, text->find('\0')));
}

}  // namespace graphopt
