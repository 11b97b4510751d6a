#include "format/json_text.h"
#include "graphopt/json.h"
#include "ir/interval.h"
#include "ir/module_calls.h"
#include "ir/value_names.h"
#include "ir/writes.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

class Writer {
 public:
  explicit Writer(const Graph& graph) : graph_(graph), names_(unique_value_names(graph)) {}

  [[nodiscard]] Json run() const {
    Json root = {{"format", "graphopt"}, {"version", kFormatVersion}};
    write_declarations(root);
    Json& forward = root["forward"] = phase(Phase::Forward, "inputs", "outputs");
    for (const Input& input : graph_.inputs()) forward["inputs"].push_back(write_input(input));
    if (graph_.has_backward) {
      Json backward = phase(Phase::Backward, "tangents", "gradients");
      backward["saved"] = Json::array();
      for (const Value* value : graph_.saved()) {
        forward["saved"].push_back(name(value));
        backward["saved"].push_back(typed(value));
      }
      for (const auto& [value, output] : graph_.tangents()) {
        backward["tangents"].emplace_back(typed(value))["output"] = output;
      }
      root["backward"] = std::move(backward);
    }
    if (!graph_.metadata.empty()) root["metadata"] = Json::parse(graph_.metadata, nullptr, false);
    return root;
  }

 private:
  [[nodiscard]] const std::string& name(const Value* value) const { return names_[value->id()]; }
  [[nodiscard]] const std::string& input_name(int input) const {
    return name(graph_.inputs()[input].value);
  }
  [[nodiscard]] Json typed(const Value* value) const {
    return {{"name", name(value)}, {"type", write_type(value->type())}};
  }

  void write_declarations(Json& root) const {
    for (const Sym& symbol : graph_.symbols) {
      const Atom& atom = *symbol.atom();
      Json& entry =
          root["symbols"].emplace_back(Json{{"name", atom.name}, {"example", atom.example}});
      if (!is_infinite(atom.bounds.min)) entry["min"] = atom.bounds.min;
      if (!is_infinite(atom.bounds.max)) entry["max"] = atom.bounds.max;
    }
    for (const Guard& guard : graph_.guards()) root["guards"].push_back(to_string(guard.condition));
    for (const Node* node : graph_.nodes()) {
      const Op& op = node->op();
      if (!graph_.ops().own().contains(op.name())) continue;
      root["schemas"][op.name()] = op.schema.text;
      if (op.tags) root["tags"][op.name()] = *op.tags;
    }
    if (graph_.default_dtype != DType::F32)
      root["default_dtype"] = torch_name(graph_.default_dtype);
    if (!graph_.opset.empty()) root["opset"] = graph_.opset;
    if (!graph_.weights_id.empty()) root["weights"] = graph_.weights_id;
    if (!graph_.keep.empty()) root["keep"] = graph_.keep;
    for (const auto& [value, bytes] : graph_.constants()) {
      if (value->is_used())
        root["constants"].emplace_back(typed(value))["data"] = encode_base64(*bytes);
    }
    for (const Module& module : modules_in_forward(graph_)) {
      Json& entry =
          root["modules"].emplace_back(Json{{"path", module.path}, {"class", module.class_name}});
      if (module.parent >= 0) entry["parent"] = module.parent;
      if (module.arguments) {
        entry["signature"] = Json::array();
        for (const auto& [name, value] : *module.arguments) entry["signature"].push_back(name);
        entry["arguments"] = named_values(*module.arguments);
      }
      if (!module.attributes.empty()) entry["attributes"] = named_values(module.attributes);
      if (module.has_hooks) entry["hooks"] = true;
      if (module.is_partial) entry["partial"] = true;
    }
  }

  [[nodiscard]] Json argument(const Arg& arg) const {
    return write_arg(arg, [&](const Arg& element) {
      if (element.is<Subgraph>()) return Json{{"graph", Writer(*element.as<Subgraph>()).run()}};
      return element.is<Value*>() ? Json("%" + name(element.as<Value*>())) : Json();
    });
  }

  [[nodiscard]] Json named_values(const Keywords& values) const {
    Json object = Json::object();
    for (const auto& [key, arg] : values) object[key] = argument(arg);
    return object;
  }

  [[nodiscard]] Json write_input(const Input& input) const {
    Json entry = input.integer
                     ? Json{{"name", name(input.value)}, {"int", write_sym(*input.integer)}}
                     : typed(input.value);
    entry["label"] = input.label;
    entry["role"] = to_string(input.role);
    if (input.aliases >= 0) entry["aliases"] = input_name(input.aliases);
    return entry;
  }

  [[nodiscard]] Json write_node(const Node& node) const {
    Json entry = {{"op", node.op().name()}, {"args", Json::array()}};
    for (size_t i = 0; i < node.args().size(); ++i) {
      const Parameter& parameter = node.op().schema.parameters[i];
      if (parameter.default_value == node.args()[i]) continue;
      Json arg = argument(node.args()[i]);
      const bool is_named = parameter.is_keyword_only || entry["args"].size() != i;
      (is_named ? entry["kwargs"][parameter.name] : entry["args"].emplace_back()) = std::move(arg);
    }
    entry["results"] = Json::array();
    for (const Value* result : node.results())
      entry["results"].push_back(result != nullptr ? typed(result) : Json());
    if (writes_arguments(node.op())) entry["functional"] = true;
    if (node.origin.module >= 0) entry["module"] = node.origin.module;
    if (!node.origin.source.empty()) entry["source"] = node.origin.source;
    if (node.origin.sequence >= 0) entry["seq"] = node.origin.sequence;
    if (node.origin.checkpoint >= 0) entry["checkpoint"] = node.origin.checkpoint;
    if (node.origin.is_saved_by_policy) entry["saves"] = true;
    if (node.origin.tracking != Tracking::On) entry["autograd"] = to_string(node.origin.tracking);
    return entry;
  }

  [[nodiscard]] Json phase(Phase phase, const char* entries, const char* results) const {
    Json json = {{entries, Json::array()}, {"nodes", Json::array()}, {results, Json::array()}};
    for (const Node* node : graph_.nodes()) {
      if (node->phase == phase) json["nodes"].push_back(write_node(*node));
    }
    for (const Exit& exit : graph_.exits()) {
      if (exit.phase != phase) continue;
      Json& entry = json[exit.kind == Exit::Kind::Mutation ? "mutations" : results].emplace_back(
          Json{{"value", name(exit.value)}});
      if (exit.input >= 0)
        entry[exit.kind == Exit::Kind::Output ? "aliases" : "input"] = input_name(exit.input);
    }
    return json;
  }

  const Graph& graph_;
  std::vector<std::string> names_;
};

std::string compact(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// Each entry of a list stands on its own line, so that files diff well.
std::string lay_out(const Json& object) {
  std::vector<std::string> members;
  for (const auto& [key, value] : object.items()) {
    std::string text;
    if (key == "forward" || key == "backward") {
      text = lay_out(value);
    } else if (value.is_array() && !value.empty()) {
      for (const Json& entry : value) text += (text.empty() ? "[\n " : ",\n ") + compact(entry);
      text += "\n]";
    } else {
      text = compact(value);
    }
    members.push_back(fmt::format("\"{}\": {}", key, text));
  }
  return fmt::format("{{\n{}\n}}", fmt::join(members, ",\n"));
}

}  // namespace

std::string to_json(const Graph& graph) { return lay_out(Writer(graph).run()) + "\n"; }

}  // namespace graphopt
