// Reads a .pt2 archive: its signature, its weights and its graph. Nothing in it is unpickled.
#include <algorithm>

#include "format/json_text.h"
#include "frontend/substitution.h"
#include "frontend/torch/composites.h"
#include "frontend/torch/conventions.h"
#include "frontend/torch/effects.h"
#include "frontend/torch/exported_nodes.h"
#include "frontend/torch/exported_schema.h"
#include "frontend/torch/pickled_tensors.h"
#include "frontend/torch/stored_tensors.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

// Tensors that share a record tend to be used one after another, so the last one read is kept.
class Records {
 public:
  explicit Records(const Archive& archive) : archive_(archive) {}

  std::string_view read(const std::string& name) {
    if (name != name_) bytes_ = archive_.read(name);
    name_ = name;
    return bytes_;
  }

  const PickledTensors& pickled(const std::string& name) {
    if (!pickled_ || name != pickled_name_) pickled_.emplace(archive_.read(name));
    pickled_name_ = name;
    return *pickled_;
  }

  // `inner` is a record of the pickle `name`.
  std::string_view read(const std::string& name, const std::string& inner) {
    name_.clear();
    return bytes_ = pickled(name).archive().read(inner);
  }

 private:
  const Archive& archive_;
  std::string pickled_name_;
  std::optional<PickledTensors> pickled_;
  std::string name_;
  std::string bytes_;
};

class ProgramReader {
 public:
  ProgramReader(const ExportedFile& file, Records& records, Recorder& recorder,
                StoredTensors& stored)
      : file_(file),
        records_(records),
        recorder_(recorder),
        stored_(stored),
        graph_(recorder.graph()),
        sizes_(file.program(), graph_),
        nodes_(file.graph(), recorder_, sizes_) {}

  void run() {
    const Json& signature =
        member(as_array(member(file_.module(), "module_call_graph"), "a list").at(0), "signature");
    const std::vector<Json> arguments = read_inputs(signature);
    if (const Json* guards = optional_member(file_.program(), "guards_code")) {
      for (const Json& guard : as_array(*guards, "\"guards_code\"")) {
        const std::string& code = as_string(guard, "a guard");
        add_exported_guard(graph_, code);
        if (code.find(".stride()") != std::string::npos ||
            code.find(".storage_offset()") != std::string::npos)
          recorder_.layouts().note_that_inputs_matter();
      }
    }
    nodes_.run();
    read_mutations();
    set_convention(recorder_, arguments, read_outputs(signature));
  }

 private:
  using Leaf = std::function<Json(const std::string& path)>;

  static Json tree(const Json& signature, const char* key) {
    return as_array(parse_document(text_in(signature, key)), key).at(1);
  }

  [[nodiscard]] Json context_of(const Json& spec) const {
    const Json* context = optional_member(spec, "context");
    if (context == nullptr || !context->is_string()) return {};
    if (spec["type"] != "collections.namedtuple")
      return Json::parse(context->get<std::string>(), nullptr, false);
    return member(member(member(file_.module(), "treespec_namedtuple_fields"),
                         text_in(spec, "context").c_str()),
                  "field_names");
  }

  // A pytree's description, with `leaf` describing its leaves in order.
  Json describe(const Json& spec, const std::string& path, const Leaf& leaf) const {
    if (optional_member(spec, "type") == nullptr) return leaf(path);
    std::string type = text_in(spec, "type");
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
    const Json& inputs = list_in(file_.graph(), "inputs");
    std::vector<const Json*> own;
    for (size_t i = 0; const Json& spec : file_.specs("input_specs")) {
      const auto [kind, value] = Variant(spec);
      const Json& input = inputs.at(i++);
      if (kind == "user_input" || kind == "constant_input") {
        own.push_back(&input);
      } else if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
        const std::string& label = text_in(value, (kind + "_name").c_str());
        const std::string& name = placeholders_[label] = text_in(member(value, "arg"), "name");
        if (kind != "tensor_constant") registered_.push_back(label);
        nodes_.define(name, [=, this, kind = kind] { return add_stored(label, kind); });
        if (file_.pickled(label) == nullptr) continue;
        nodes_.define_wrapper(name, [=, this, kind = kind](const std::string& path) {
          return add_inner_tensor(label, kind, path);
        });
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

  // Export does not recognize a buffer that the model reaches through a list or another object, as
  // caches do, and makes it a constant without a name. Its place in the archive gives it away.
  [[nodiscard]] std::string registered_name(const ExportedFile::Payload& constant) const {
    for (const std::string& label : registered_) {
      const auto other = file_.payloads().find(label);
      if (other != file_.payloads().end() && other->second.record == constant.record &&
          sizes_.type(*other->second.meta) == sizes_.type(*constant.meta))
        return label;
    }
    return "";
  }

  Value* add_stored(const std::string& label, const std::string& kind) {
    const ExportedFile::Payload& payload = file_.payload(label);
    const bool is_constant = kind == "tensor_constant";
    const bool is_unnamed = is_constant && label.find("lifted_tensor_") != std::string::npos;
    return stored_.value_of(
        {.label = is_unnamed ? registered_name(payload) : label,
         .role = kind == "parameter" ? Input::Role::Parameter : Input::Role::Buffer,
         .type = sizes_.type(*payload.meta),
         .storage = payload.record,
         .bytes = [&records = records_, &payload] { return records.read(payload.record); },
         .section = payload.is_constant ? StoredTensor::Section::Constants
                                        : StoredTensor::Section::Weights,
         .may_be_a_buffer = is_constant,
         .requires_grad = payload.meta->value("requires_grad", Json()) == true});
  }

  Value* add_inner_tensor(const std::string& label, const std::string& kind,
                          const std::string& path) {
    const std::string& record = file_.pickled(label)->record;
    const PickledTensors::Part part =
        in_context([&] { return fmt::format("'{}.{}'", label, path); },
                   [&] { return records_.pickled(record).part(path); });
    return stored_.value_of(
        {.label = label + "." + path,
         .role = kind == "parameter" ? Input::Role::Parameter : Input::Role::Buffer,
         .type = part.type,
         .storage = record + "/" + part.record,
         .bytes = [&records = records_, &record, part] {
           return records.read(record, part.record);
         }});
  }

  // A functional program gives the new values of what it updates as outputs.
  void read_mutations() {
    std::vector<std::pair<Value*, Value*>> copies;
    for (const Json& spec : file_.specs("output_specs")) {
      const auto [kind, value] = Variant(spec);
      if (!kind.ends_with("_mutation")) continue;
      const std::string& name = text_in(value, (kind.substr(0, kind.rfind('_')) + "_name").c_str());
      Value* target = nodes_.lookup(kind == "user_input_mutation" ? name : placeholders_[name]);
      Value* updated = nodes_.lookup(name_of(member(value, "arg")));
      if (stored_.is_shared(target)) {
        copies.emplace_back(target, recorder_.tensor("aten.clone", {updated}));
      } else if (target->kind() == Value::Kind::Input) {
        recorder_.add_mutation(target, updated);
      } else {
        fail("'{}' is not an input", name);
      }
    }
    for (const auto& [target, updated] : copies) recorder_.call("aten.copy_", {target, updated});
  }

  Json read_outputs(const Json& signature) {
    std::vector<Json> results;
    for (const Json& spec : file_.specs("output_specs")) {
      const auto [kind, value] = Variant(spec);
      const Json& given = member(value, "arg");
      if (kind.ends_with("_mutation")) continue;
      if (is_among(kind, "loss_output gradient_to_parameter gradient_to_user_input")) {
        results.push_back(describe_output(recorder_, nodes_.lookup(text_in(given, "name"))));
      } else if (kind != "user_output") {
        fail<UnsupportedError>("the model gives a {}, which no graph can hold", kind);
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

  const ExportedFile& file_;
  Records& records_;
  Recorder& recorder_;
  StoredTensors& stored_;
  Graph& graph_;
  ExportedSizes sizes_;
  ExportedNodes nodes_;
  std::map<std::string, std::string> placeholders_;  // by label
  std::vector<std::string> registered_;              // the labels of parameters and buffers
};

}  // namespace

void read_exported_program(const Archive& archive, const std::vector<std::string>& keep,
                           Graph& graph) try {
  const ExportedFile file(archive);
  const DefaultDtype default_dtype(file.default_dtype());
  Records records(archive);
  const std::shared_ptr<OpTable> ops(std::shared_ptr<OpTable>(), &graph.ops());
  const auto record = [&](Recorder& recorder, StoredTensors& stored) {
    recorder.graph().default_dtype = file.default_dtype();
    ProgramReader(file, records, recorder, stored).run();
  };
  copy_graph(*record_model(ops, keep, record), graph);
} catch (const Json::exception& error) {
  fail("the exported program is malformed: {}", error.what());
} catch (const std::out_of_range&) {
  fail("the exported program is malformed: a list is too short");
}

}  // namespace graphopt::readers
