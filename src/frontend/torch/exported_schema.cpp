#include "frontend/torch/exported_schema.h"

#include <algorithm>
#include <array>

#include "format/json_text.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

constexpr int64_t kSchemaMajor = 8;

// For a list, the kind of its elements; "" for any that is a union itself.
std::optional<std::string> element_kind(const std::string& kind) {
  static const std::map<std::string, std::string> kinds = {{"as_tensors", "as_tensor"},
                                                           {"as_ints", "as_int"},
                                                           {"as_floats", "as_float"},
                                                           {"as_strings", "as_string"},
                                                           {"as_bools", "as_bool"},
                                                           {"as_sym_ints", "as_sym_int"},
                                                           {"as_sym_floats", "as_sym_float"},
                                                           {"as_sym_bools", "as_sym_bool"},
                                                           {"as_int_lists", "as_ints"},
                                                           {"as_float_lists", "as_floats"},
                                                           {"as_nested_tensors", "as_tensors"},
                                                           {"as_optional_tensors", ""}};
  return kinds.contains(kind) ? std::optional(kinds.at(kind)) : std::nullopt;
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

// The dtype of a float that some op makes without being given a float or a dtype.
std::optional<DType> find_default_dtype(const Json& graph) {
  const auto dtype_of = [&](const Json& argument) -> std::optional<DType> {
    const Json* tensor = optional_member(argument, "as_tensor");
    if (tensor == nullptr) return std::nullopt;
    const Json& meta = member(member(graph, "tensor_values"), name_of(*tensor).c_str());
    return exported_dtype(member(meta, "dtype"));
  };
  for (const Json& node : list_in(graph, "nodes")) {
    const std::string& target = text_in(node, "target");
    bool is_told = !target.starts_with("torch.ops.aten.") ||
                   target.starts_with("torch.ops.aten.float_power.");  // always float64
    for (const Json& input : list_in(node, "inputs")) {
      for (const Json& argument : elements(member(input, "arg"))) {
        if (argument.contains("as_graph")) {
          if (const auto found = find_default_dtype(inner_graph(argument))) return found;
        }
        const std::optional<DType> dtype = dtype_of(argument);
        is_told = is_told || argument.contains("as_scalar_type") ||
                  (dtype && *dtype != DType::Bool && !is_integer(*dtype));
      }
    }
    if (is_told || list_in(node, "outputs").empty()) continue;
    if (const auto made = dtype_of(node["outputs"][0]); made && is_float(*made)) return made;
  }
  return std::nullopt;
}

}  // namespace

bool is_list_kind(const std::string& kind) { return element_kind(kind).has_value(); }

std::vector<Json> elements(const Json& argument) {
  const auto [kind, value] = Variant(argument);
  const auto element = element_kind(kind);
  if (!element) return {argument};
  std::vector<Json> items;
  for (const Json& item : as_array(value, "a list"))
    items.push_back(element->empty() ? item : Json{{*element, item}});
  return items;
}

Arg plain_arg(const std::string& kind, const Json& value) {
  constexpr std::array kFormats = {"contiguous_format", "channels_last", "channels_last_3d",
                                   "preserve_format"};
  constexpr int64_t kStrided = 7;
  if (kind == "as_none") return {};
  if (kind == "as_bool") return value == true;
  if (kind == "as_int") return as_integer(value, "an integer");
  if (kind == "as_string") return as_string(value, "a string");
  if (kind == "as_scalar_type") return exported_dtype(value);
  if (kind == "as_device") return Tag{Tag::Kind::Device, exported_device(value)};
  if (kind == "as_layout" && value == kStrided) return Tag{Tag::Kind::Layout, "strided"};
  if (kind == "as_memory_format" && value >= 1 && value <= kFormats.size())
    return Tag{Tag::Kind::MemoryFormat, kFormats.at(as_integer(value, "a memory format") - 1)};
  if (kind == "as_operator")
    return Tag{Tag::Kind::Op, as_string(value, "an op").substr(std::size("torch.ops.") - 1)};
  if (kind == "as_complex") {
    const auto part = [&](const char* key) {
      return plain_arg("as_float", member(value, key)).to_real().example();
    };
    return std::complex(part("real"), part("imag"));
  }
  if (kind != "as_float") fail<UnsupportedError>("an argument of the kind '{}'", kind);
  const std::map<Json, Json> words = {{"Infinity", "inf"}, {"-Infinity", "-inf"}, {"NaN", "nan"}};
  return read_arg({{"float", words.contains(value) ? words.at(value) : value}}, {}, {});
}

ExportedFile::ExportedFile(const Archive& archive) {
  const std::string model = model_name(archive);
  program_ = parse_document(archive.read(fmt::format("models/{}.json", model)));
  const int64_t major =
      as_integer(member(member(program_, "schema_version"), "major"), "a version");
  if (major != kSchemaMajor)
    fail<UnsupportedError>("its schema has version {}, and graphopt reads {}", major, kSchemaMajor);
  for (const std::string section : {"weights", "constants"}) {
    const std::string folder = fmt::format("data/{}/", section);
    const std::string file = fmt::format("{}{}_{}_config.json", folder, model, section);
    if (!archive.has(file)) continue;
    const Json& config = configs_[section] = parse_document(archive.read(file));
    for (const auto& [label, entry] : member(config, "config").items()) {
      Payload payload{folder + text_in(entry, "path_name"), nullptr, section == "constants"};
      if (member(entry, "use_pickle") == false) payload.meta = &member(entry, "tensor_meta");
      (payload.meta != nullptr ? payloads_ : pickled_).emplace(label, std::move(payload));
    }
  }
}

const ExportedFile::Payload& ExportedFile::payload(const std::string& label) const {
  if (payloads_.contains(label)) return payloads_.at(label);
  fail<UnsupportedError>(
      "'{}' is stored as a pickle, which graphopt does not load\n  help: export plain tensors, "
      "and save them with PyTorch 2.9 or later; run_decompositions() takes a tensor subclass apart",
      label);
}

const ExportedFile::Payload* ExportedFile::pickled(const std::string& label) const {
  return pickled_.contains(label) ? &pickled_.at(label) : nullptr;
}

DType ExportedFile::default_dtype() const {
  return find_default_dtype(graph()).value_or(DType::F32);
}

}  // namespace graphopt::readers
