// Reads a .pt2 archive: its signature, its weights and its graph. Nothing in it is unpickled.
#include <algorithm>

#include "import/json_text.h"
#include "import/weights.h"
#include "readers/archive.h"
#include "readers/conventions.h"
#include "readers/exported_nodes.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

constexpr int64_t kSchemaMajor = 8;

const std::string& text(const Json& object, const char* key) {
  return as_string(member(object, key), key);
}

std::string model_name(const Archive& archive) {
  constexpr std::string_view kFolder = "models/";
  constexpr std::string_view kExtension = ".json";
  std::vector<std::string> models;
  for (const std::string& name : archive.names()) {
    if (name.starts_with(kFolder) && name.ends_with(kExtension))
      models.push_back(
          name.substr(kFolder.size(), name.size() - kFolder.size() - kExtension.size()));
  }
  if (models.size() != 1) {
    fail<UnsupportedError>(
        "the archive holds {} exported programs\n  help: save one with torch.export.save",
        models.size());
  }
  return models[0];
}

class ProgramReader {
 public:
  ProgramReader(const Archive& archive, std::string model, const Json& program,
                const std::vector<std::string>& keep, Graph& graph)
      : archive_(archive),
        model_(std::move(model)),
        program_(program),
        module_(member(program, "graph_module")),
        graph_(graph),
        recorder_(graph, keep),
        sizes_(program, graph),
        nodes_(member(module_, "graph"), recorder_, sizes_) {}

  void run() {
    const Json& signature =
        member(as_array(member(module_, "module_call_graph"), "a list").at(0), "signature");
    const std::vector<Json> arguments = read_inputs(signature);
    if (const Json* guards = optional_member(program_, "guards_code")) {
      for (const Json& guard : as_array(*guards, "\"guards_code\""))
        add_exported_guard(graph_, as_string(guard, "a guard"));
    }
    nodes_.run();
    set_convention(graph_, arguments, read_outputs(signature));
    recorder_.finish();
  }

 private:
  using Leaf = std::function<Json(const std::string& path)>;

  [[nodiscard]] const Json& specs(const char* key) const {
    return as_array(member(member(module_, "signature"), key), key);
  }

  static Json tree(const Json& signature, const char* key) {
    return as_array(parse_document(text(signature, key)), key).at(1);
  }

  [[nodiscard]] Json context_of(const Json& spec) const {
    const Json* context = optional_member(spec, "context");
    if (context == nullptr || !context->is_string()) return {};
    if (spec["type"] != "collections.namedtuple")
      return Json::parse(context->get<std::string>(), nullptr, false);
    return member(
        member(member(module_, "treespec_namedtuple_fields"), text(spec, "context").c_str()),
        "field_names");
  }

  // A pytree's description, with `leaf` describing its leaves in order.
  Json describe(const Json& spec, const std::string& path, const Leaf& leaf) const {
    if (optional_member(spec, "type") == nullptr) return leaf(path);
    std::string type = text(spec, "type");
    if (const size_t dot = type.rfind('.'); dot != std::string::npos) type[dot] = ':';
    Json context = context_of(spec);
    if (context.is_discarded()) context = nullptr;
    const Json& children = as_array(member(spec, "children_spec"), "\"children_spec\"");
    // A dataclass lists the fields that are there, and then those that are None.
    const Json& keys =
        context.is_array() && context.size() == 2 && context[0].is_array() ? context[0] : context;
    std::vector<Json> items;
    for (const Json& child : children) {
      const size_t i = items.size();
      const Json key = keys.is_array() && keys.size() == children.size() ? keys[i] : Json(i);
      items.push_back(describe(
          child, path + "." + (key.is_string() ? key.get<std::string>() : key.dump()), leaf));
    }
    return describe_container(type, context, std::move(items));
  }

  std::vector<Json> read_inputs(const Json& signature) {
    const Json& inputs = as_array(member(member(module_, "graph"), "inputs"), "\"inputs\"");
    std::vector<const Json*> own;
    for (size_t i = 0; const Json& spec : specs("input_specs")) {
      const auto [kind, value] = Variant(spec);
      const Json& input = inputs.at(i++);
      if (kind == "user_input" || kind == "constant_input") {
        own.push_back(&input);
      } else if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
        const std::string& label = text(value, (kind + "_name").c_str());
        const std::string& name = placeholders_[label] = text(member(value, "arg"), "name");
        nodes_.define(name, [=, this, kind = kind] { return add_stored(label, kind); });
      } else {
        fail<UnsupportedError>("the model takes a {}, which no graph can hold", kind);
      }
    }
    size_t next = 0;
    const Leaf leaf = [&](const std::string& path) -> Json {
      const Json& input = *own.at(next++);
      const Value* value = nodes_.add_input(input, path);
      return value != nullptr ? Json{{"tensor", value->index()}}
                              : describe_constant(nodes_.arg(input));
    };
    const Json spec = tree(signature, "in_spec");
    const Json* names = optional_member(signature, "forward_arg_names");
    std::vector<Json> arguments;
    for (const Json& group : member(spec, "children_spec")) {
      const Json keywords = context_of(group);
      for (size_t i = 0; const Json& child : member(group, "children_spec")) {
        std::string name = fmt::format("arg{}", arguments.size());
        if (names != nullptr && arguments.size() < names->size())
          name = as_string((*names)[arguments.size()], "a name");
        if (keywords.is_array()) name = as_string(keywords.at(i++), "a keyword");
        arguments.push_back(named(name, describe(child, name, leaf)));
      }
    }
    return arguments;
  }

  // The payload's entry, with the folder that holds its record.
  std::pair<std::string, const Json*> find_payload(const std::string& label) {
    for (const char* kind : {"weights", "constants"}) {
      const std::string folder = fmt::format("data/{}/", kind);
      const std::string file = fmt::format("{}{}_{}_config.json", folder, model_, kind);
      if (!configs_.contains(file) && archive_.has(file))
        configs_[file] = parse_document(archive_.read(file));
      if (!configs_.contains(file)) continue;
      const Json* entry = optional_member(member(configs_[file], "config"), label.c_str());
      if (entry != nullptr && member(*entry, "use_pickle") == false) return {folder, entry};
    }
    fail<UnsupportedError>(
        "'{}' is stored as a pickle, which graphopt does not load\n  help: export plain tensors, "
        "and save them with PyTorch 2.9 or later",
        label);
  }

  Value* add_stored(const std::string& label, const std::string& kind) {
    const auto [folder, entry] = find_payload(label);
    const std::string record = folder + text(*entry, "path_name");
    const TensorType stored = sizes_.type(member(*entry, "tensor_meta"));
    std::vector<std::pair<TensorType, Value*>>& sharers = by_record_[record];
    for (const auto& [type, value] : sharers) {
      if (type == stored) return value;  // a tied weight
    }
    const TensorType type = dense_type_like(stored);
    std::string storage = in_context([&] { return label; },
                                     [&] { return relaid(archive_.read(record), stored, type); });
    if (kind == "tensor_constant" && label.find("lifted_tensor_") != std::string::npos)
      return recorder_.add_literal(type, std::move(storage));
    Value* value = recorder_.add_weight(
        label, kind == "parameter" ? Input::Role::Parameter : Input::Role::Buffer, type,
        std::move(storage));
    for (const auto& [other_type, other] : sharers) recorder_.note_overlap(other, value);
    sharers.emplace_back(stored, value);
    return value;
  }

  Json read_outputs(const Json& signature) {
    std::vector<Json> results;
    for (const Json& spec : specs("output_specs")) {
      const auto [kind, value] = Variant(spec);
      const Json& given = member(value, "arg");
      if (kind.ends_with("_mutation")) {
        const std::string& name = text(value, (kind.substr(0, kind.rfind('_')) + "_name").c_str());
        const Value* input =
            nodes_.lookup(kind == "user_input_mutation" ? name : placeholders_[name]);
        if (input->kind() != Value::Kind::Input) fail("'{}' is not an input", name);
        graph_.add_exit({Exit::Kind::Mutation, Phase::Forward, nodes_.lookup(text(given, "name")),
                         input->index()});
      } else if (kind != "user_output") {  // a loss or a gradient
        results.push_back(describe_output(recorder_, nodes_.lookup(text(given, "name"))));
      } else if (const auto number = nodes_.number(given)) {
        results.push_back(describe_output(recorder_, *number));
      } else {
        const Arg result = nodes_.arg(given);
        results.push_back(result.is<Value*>() ? describe_output(recorder_, result.as<Value*>())
                                              : describe_constant(result));
      }
    }
    size_t used = 0;
    const Json nested = describe(tree(signature, "out_spec"), "", [&](const std::string&) {
      return used++ < results.size() ? results[used - 1] : Json();
    });
    return used == results.size() ? nested : describe_container("builtins:tuple", nullptr, results);
  }

  const Archive& archive_;
  std::string model_;
  const Json& program_;
  const Json& module_;
  Graph& graph_;
  Recorder recorder_;
  ExportedSizes sizes_;
  ExportedNodes nodes_;
  std::map<std::string, std::string> placeholders_;  // by label
  std::map<std::string, Json> configs_;
  std::map<std::string, std::vector<std::pair<TensorType, Value*>>> by_record_;
};

}  // namespace

void read_exported_program(const Archive& archive, const std::vector<std::string>& keep,
                           Graph& graph) try {
  const std::string model = model_name(archive);
  const Json program = parse_document(archive.read(fmt::format("models/{}.json", model)));
  const int64_t major = as_integer(member(member(program, "schema_version"), "major"), "a version");
  if (major != kSchemaMajor)
    fail<UnsupportedError>("its schema has version {}, and graphopt reads {}", major, kSchemaMajor);
  ProgramReader(archive, model, program, keep, graph).run();
} catch (const Json::exception& error) {
  fail("the exported program is malformed: {}", error.what());
} catch (const std::out_of_range&) {
  fail("the exported program is malformed: a list is too short");
}

}  // namespace graphopt::readers
