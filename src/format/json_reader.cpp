#include "format/json_reader.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "format/json_args.h"
#include "format/json_text.h"
#include "graphopt/json.h"
#include "support/encoding.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Nothing if the file does not tell the op's tags, which differs from telling that it has none.
std::optional<TorchTags> tags_of(const Json& root, const std::string& op) {
  const Json* by_op = optional_member(root, "tags");
  const Json* listed = by_op != nullptr ? optional_member(*by_op, op.c_str()) : nullptr;
  if (listed == nullptr) return std::nullopt;
  TorchTags tags;
  for (const Json& tag : as_array(*listed, "an op's tags")) tags.insert(as_string(tag, "a tag"));
  return tags;
}

enum class Presence : uint8_t { Required, Optional };

class Reader {
 public:
  Reader(Graph& graph, CallImporter& importer) : graph_(graph), importer_(importer) {}

  void run(const Json& root) {
    check_version(root);
    read_declarations(root);
    const Scope constants = scope_;
    const Json& forward = member(root, "forward");
    place_ = {"forward"};
    in_context([] { return "forward"; }, [&] { read_forward(forward); });
    place_.clear();
    read_module_calls(root);
    forward_scope_ = std::exchange(scope_, constants);
    if (const Json* backward = optional_member(root, "backward")) {
      graph_.has_backward = true;
      phase_ = Phase::Backward;
      place_ = {"backward"};
      in_context([] { return "backward"; }, [&] { read_backward(*backward); });
    }
    place_.clear();
    importer_.finish();
  }

  // The keys and indices that lead to what is being read.
  [[nodiscard]] const std::vector<std::string>& place() const { return place_; }

 private:
  using Scope = std::unordered_map<std::string, Value*>;

  static const std::string& text(const Json& object, const char* key) {
    return as_string(member(object, key), fmt::format("\"{}\"", key));
  }

  static std::string optional_text(const Json& object, const char* key) {
    return optional_member(object, key) != nullptr ? text(object, key) : "";
  }

  static int64_t integer_or(const Json& object, const char* key, int64_t otherwise) {
    const Json* value = optional_member(object, key);
    return value != nullptr ? as_integer(*value, fmt::format("\"{}\"", key)) : otherwise;
  }

  // Calls `read` on each element of the array at `key`. An error names the element.
  template <class Read>
  void each(const Json& object, const char* key, Presence presence, const Read& read) {
    if (presence == Presence::Optional && optional_member(object, key) == nullptr) return;
    const Json& entries = as_array(member(object, key), fmt::format("\"{}\"", key));
    place_.insert(place_.end(), {key, ""});
    for (size_t i = 0; i < entries.size(); ++i) {
      place_.back() = std::to_string(i);
      in_context([&] { return fmt::format("{}[{}]{}", key, i, sketch(entries[i])); },
                 [&] { read(entries[i]); });
    }
    place_.resize(place_.size() - 2);
  }

  // What helps a person to find the entry, such as " (y, aten.tanh.default, model.py:4)".
  static std::string sketch(const Json& entry) {
    std::vector<std::string> details;
    for (const char* pointer : {"/results/0/name", "/name", "/op", "/source"}) {
      const Json::json_pointer at(pointer);
      if (entry.contains(at) && entry[at].is_string())
        details.push_back(entry[at].get<std::string>());
    }
    return details.empty() ? "" : fmt::format(" ({})", fmt::join(details, ", "));
  }

  static void check_version(const Json& root) {
    if (!root.is_object() || root.value("format", Json()) != "graphopt") {
      fail(
          "this is not a graph file: it lacks \"format\": \"graphopt\"\n  help: graphopt.export "
          "writes one");
    }
    const int64_t version = as_integer(member(root, "version"), "\"version\"");
    if (version > kFormatVersion) {
      fail<UnsupportedError>(
          "the file has format version {}, and this graphopt reads up to {}\n  help: upgrade "
          "graphopt",
          version, kFormatVersion);
    }
    if (version < 1) fail("there is no format version {}", version);
  }

  void define(const std::string& name, Value* value) {
    if (!scope_.emplace(name, value).second) fail("'{}' is defined twice", name);
  }

  [[nodiscard]] Value* lookup(const std::string& name) const {
    const auto found = scope_.find(name);
    if (found != scope_.end()) return found->second;
    if (phase_ == Phase::Backward && forward_scope_.contains(name)) {
      fail(
          "'{}' is not defined in backward: forward has it, but backward does not take it as saved",
          name);
    }
    fail("'{}' is not defined before this use", name);
  }

  [[nodiscard]] int input_named(const std::string& name) const {
    const Scope& scope = phase_ == Phase::Forward ? scope_ : forward_scope_;
    const auto found = scope.find(name);
    if (found == scope.end() || found->second->kind() != Value::Kind::Input)
      fail("'{}' is not an input of forward", name);
    return found->second->index();
  }

  [[nodiscard]] int module_index(const Json& object, const char* key) const {
    const int64_t index = integer_or(object, key, -1);
    if (index < -1 || index >= std::ssize(graph_.modules))
      fail("there is no module {} before this use", index);
    return static_cast<int>(index);
  }

  [[nodiscard]] TensorType type_of(const Json& entry) const {
    return read_type(member(entry, "type"), symbols_);
  }

  void read_declarations(const Json& root) {
    each(root, "symbols", Presence::Optional, [&](const Json& symbol) {
      const Interval bounds{integer_or(symbol, "min", Interval().min),
                            integer_or(symbol, "max", Interval().max)};
      graph_.symbols.push_back(
          declare_symbol(symbols_, text(symbol, "name"), bounds,
                         as_integer(member(symbol, "example"), "\"example\"")));
    });
    each(root, "guards", Presence::Optional, [&](const Json& guard) {
      graph_.require(parse_whole(parse_condition, as_string(guard, "a guard"), symbols_),
                     "the model was captured for certain sizes");
    });
    if (const Json* schemas = optional_member(root, "schemas")) {
      for (const auto& [name, schema] : schemas->items())
        graph_.ops().declare(Schema::parse(as_string(schema, "a schema")), tags_of(root, name));
    }
    each(root, "keep", Presence::Optional,
         [&](const Json& op) { graph_.keep.push_back(as_string(op, "an op's name")); });
    each(root, "modules", Presence::Optional, [&](const Json& module) {
      graph_.modules.push_back(
          {text(module, "path"), text(module, "class"), module_index(module, "parent")});
    });
    each(root, "constants", Presence::Optional, [&](const Json& constant) {
      const std::string& name = text(constant, "name");
      define(name,
             graph_.add_constant(name, type_of(constant), decode_base64(text(constant, "data"))));
    });
    if (optional_member(root, "default_dtype") != nullptr)
      graph_.default_dtype = parse_default_dtype(text(root, "default_dtype"));
    graph_.opset = optional_text(root, "opset");
    graph_.weights_id = optional_text(root, "weights");
    if (const Json* metadata = optional_member(root, "metadata"))
      graph_.metadata = metadata->dump();
  }

  [[nodiscard]] Arg argument(const Json& json) const {
    if (!json.is_object() || !json.contains("graph"))
      return read_arg(json, symbols_, [&](const std::string& name) { return lookup(name); });
    const std::string text = json["graph"].dump(-1, ' ', true, Json::error_handler_t::replace);
    return Subgraph(parse_json(text, graph_.shared_ops(), "its graph"));
  }

  [[nodiscard]] std::optional<Keywords> named_values(const Json& entry, const char* key) const {
    const Json* object = optional_member(entry, key);
    if (object == nullptr) return std::nullopt;
    Keywords values;
    for (const auto& [name, json] : object->items()) values.emplace_back(name, argument(json));
    return values;
  }

  // The arguments name forward's values, so they are read after those.
  void read_module_calls(const Json& root) {
    auto module = graph_.modules.begin();
    each(root, "modules", Presence::Optional, [&](const Json& entry) {
      module->arguments = named_values(entry, "arguments");
      module->attributes = named_values(entry, "attributes").value_or(Keywords());
      // The order of an object's keys means nothing, and tools change it.
      std::ranges::sort(module->attributes, {}, &Keywords::value_type::first);
      if (module->arguments) {
        const Json signature = entry.value("signature", Json::array());
        std::ranges::stable_sort(*module->arguments, {}, [&](const auto& argument) {
          return std::find(signature.begin(), signature.end(), argument.first) - signature.begin();
        });
      }
      for (const auto& [name, value] : module->attributes)
        value.for_each_value([](const Value*) { fail("an attribute cannot be a tensor"); });
      module->has_hooks = entry.value("hooks", Json()) == true;
      module->is_partial = entry.value("partial", Json()) == true;
      ++module;
    });
  }

  void read_input(const Json& entry) {
    Input input{.label = optional_text(entry, "label")};
    if (optional_member(entry, "role") != nullptr) input.role = parse_role(text(entry, "role"));
    if (optional_member(entry, "aliases") != nullptr)
      input.aliases = input_named(text(entry, "aliases"));
    if (const Json* integer = optional_member(entry, "int"))
      input.integer = read_sym(*integer, symbols_);
    const TensorType type = input.integer ? TensorType{.dtype = DType::I64} : type_of(entry);
    define(text(entry, "name"), graph_.add_input(text(entry, "name"), type, std::move(input)));
  }

  [[nodiscard]] RecordedCall call_of(const Json& entry) const {
    RecordedCall call{.phase = phase_, .is_functional = entry.value("functional", Json()) == true};
    for (const Json& json : as_array(member(entry, "args"), "\"args\""))
      call.positional.push_back(argument(json));
    call.keywords = named_values(entry, "kwargs").value_or(Keywords());
    for (const Json& result : as_array(member(entry, "results"), "\"results\""))
      call.results.push_back(result.is_null() ? std::nullopt : std::optional(type_of(result)));
    call.origin = {module_index(entry, "module"), optional_text(entry, "source"),
                   integer_or(entry, "seq", -1),
                   static_cast<int>(integer_or(entry, "checkpoint", -1)),
                   entry.value("saves", Json()) == true};
    if (optional_member(entry, "autograd") != nullptr)
      call.origin.tracking = parse_tracking(text(entry, "autograd"));
    call.op = text(entry, "op");
    if (const Json* symbol = optional_member(entry, "binds"))
      call.binds = read_sym(*symbol, symbols_);
    return call;
  }

  void read_node(const Json& entry) {
    if (!entry.is_object()) fail("a node must be an object");
    RecordedCall call = call_of(entry);
    const Types types = call.results;
    const Json& results = member(entry, "results");
    const size_t first_new_value = graph_.value_count();
    const std::vector<Value*> values = importer_.add(std::move(call));
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] == nullptr || !types[i]) continue;
      if (!same_example_shape(values[i]->type(), *types[i])) {
        fail("its result is recorded as {}, but its arguments give {}", *types[i],
             values[i]->type());
      }
      if (std::cmp_greater_equal(values[i]->id(), first_new_value))
        values[i]->set_name(text(results[i], "name"));
      define(text(results[i], "name"), values[i]);
    }
  }

  void read_exits(const Json& object, const char* key, Presence presence, Exit::Kind kind) {
    each(object, key, presence, [&](const Json& entry) {
      const char* input = kind == Exit::Kind::Output ? "aliases" : "input";
      const bool has_input = kind != Exit::Kind::Output || optional_member(entry, input) != nullptr;
      Value* value = lookup(text(entry, "value"));
      const int viewed = value->base()->kind() == Value::Kind::Input ? value->base()->index() : -1;
      graph_.add_exit({kind, phase_, value, has_input ? input_named(text(entry, input)) : viewed});
    });
  }

  void read_forward(const Json& forward) {
    each(forward, "inputs", Presence::Required, [&](const Json& input) { read_input(input); });
    each(forward, "nodes", Presence::Required, [&](const Json& node) { read_node(node); });
    read_exits(forward, "outputs", Presence::Required, Exit::Kind::Output);
    read_exits(forward, "mutations", Presence::Optional, Exit::Kind::Mutation);
    each(forward, "saved", Presence::Optional,
         [&](const Json& name) { saved_.push_back(lookup(as_string(name, "a name"))); });
  }

  void link_saved(const Json& entry, Value* saved) {
    const TensorType& given = saved->type();
    const TensorType taken = type_of(entry);
    if (given.dtype != taken.dtype || given.sizes != taken.sizes ||
        !same_strides(given.sizes, given.strides, taken.strides)) {
      fail(
          "forward saves '{}' as {}, but backward takes it as {}\n  help: both graphs must come "
          "from one capture; "
          "to change a saved tensor, use a rule",
          saved->name(), given, taken);
    }
    define(text(entry, "name"), saved);
  }

  void read_backward(const Json& backward) {
    const size_t taken = as_array(member(backward, "saved"), "\"saved\"").size();
    if (taken != saved_.size()) {
      fail(
          "forward saves {} tensors, but backward takes {}\n  help: both graphs must come from one "
          "capture",
          saved_.size(), taken);
    }
    auto next = saved_.begin();
    each(backward, "saved", Presence::Required,
         [&](const Json& entry) { link_saved(entry, *next++); });
    each(backward, "tangents", Presence::Required, [&](const Json& tangent) {
      const int64_t output =
          std::clamp<int64_t>(as_integer(member(tangent, "output"), "\"output\""), -1, INT32_MAX);
      define(text(tangent, "name"),
             graph_.add_tangent(text(tangent, "name"), type_of(tangent), static_cast<int>(output)));
    });
    each(backward, "nodes", Presence::Required, [&](const Json& node) { read_node(node); });
    read_exits(backward, "gradients", Presence::Required, Exit::Kind::Gradient);
    read_exits(backward, "mutations", Presence::Optional, Exit::Kind::Mutation);
  }

  Graph& graph_;
  CallImporter& importer_;
  std::vector<std::string> place_;
  Phase phase_ = Phase::Forward;
  SymbolScope symbols_;
  Scope scope_;
  Scope forward_scope_;
  std::vector<Value*> saved_;
};

}  // namespace

void read_json(std::string_view text, const std::string& file, Graph& graph,
               CallImporter& importer) {
  Reader reader(graph, importer);
  try {
    reader.run(parse_document(text));
  } catch (const Error& error) {
    // A syntax error brings its line. For any other, the reader's place is looked up in the text.
    constexpr std::string_view kSyntax = "parse error at line ";
    const std::string_view message = error.what();
    const size_t at = reader.place().empty() ? message.find(kSyntax) : std::string_view::npos;
    const std::string_view rest =
        at != std::string_view::npos ? message.substr(at + kSyntax.size()) : "";
    const std::string line = rest.empty() ? std::to_string(line_of(text, reader.place()))
                                          : std::string(rest.substr(0, rest.find(',')));
    error.rethrow_in(fmt::format("{}:{}", file, line));
  }
}

}  // namespace graphopt
