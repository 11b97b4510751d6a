#include "format/json_text.h"
#include "graphopt/library.h"
#include "report/description.h"
#include "rules/standard_survey.h"
#include "support/elf.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace {

Json inspect_library(const std::filesystem::path& file) {
  const SharedBytes image = map_file(file);
  Json description = description_in(image.view);
  description["needs"] = elf::needed_libraries(image.view);
  return description;
}

Json inspect_graph(const Graph& graph) {
  const Report report = compile(*graph.clone(), {.emit = Emit::Ir, .opset = Opset::Lowered}).report;
  Json description = describe_graph(graph, report);
  description["forward_nodes"] = report.forward_nodes;
  description["backward_nodes"] = report.backward_nodes;
  Json& patterns = description["patterns"] = Json::object();
  for (const auto& [name, count] : rules::count_standard_patterns(graph)) patterns[name] = count;
  return description;
}

std::string plain(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

std::string entry_text(const Json& entry) {
  if (!entry.is_object()) return plain(entry);
  std::string text = entry.contains("name") ? plain(entry["name"]) + ": " : "";
  text += plain(member(entry, "type"));
  if (entry.contains("role") && entry["role"] != "argument") text += ", " + plain(entry["role"]);
  for (const auto& [key, words] : {std::pair("stored", "stored"),
                                   {"updated", "updated"},
                                   {"has_gradient", "with a gradient"}}) {
    if (entry.contains(key)) text += fmt::format(", {}", words);
  }
  return entry.contains("bytes") ? fmt::format("{}, {} bytes", text, plain(entry["bytes"])) : text;
}

}  // namespace

std::string inspect(const std::filesystem::path& file, const ReadOptions& options,
                    std::shared_ptr<OpTable> ops) {
  const Json description =
      file_starts_with(file, kElfMagic)
          ? in_context([&] { return file.string(); }, [&] { return inspect_library(file); })
          : inspect_graph(*read_graph(file, options, std::move(ops)));
  return description.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string summarize_inspection(const std::string& json) {
  const Json description = parse_document(json);
  std::string text;
  const auto row = [&](std::string_view name, const std::string& value) {
    text += fmt::format("{:<10}{}\n", name, value);
  };
  const auto field = [&](const char* key) { return plain(member(description, key)); };
  const bool is_library = description.contains("abi");
  row("kind", is_library ? fmt::format("a library for {} ({}), {} a backward", field("target"),
                                       field("arch"),
                                       description["has_backward"] == true ? "with" : "without")
                         : fmt::format("a graph of {} forward and {} backward nodes",
                                       field("forward_nodes"), field("backward_nodes")));
  row("versions", fmt::format("graphopt {}, {} {}, PyTorch {}", field("compiler"),
                              is_library ? "ABI" : "format", field(is_library ? "abi" : "format"),
                              field("torch")));
  const auto rows = [&](const Json& object, const char* key, const char* name) {
    if (!object.contains(key)) return;
    if (object[key].empty()) row(name, "none");
    for (const Json& entry : object[key])
      row(&entry == &object[key].front() ? name : "", entry_text(entry));
  };
  Json entries = description.value("more_entries", Json::array());
  entries.insert(entries.begin(), description);
  for (const Json& entry : entries) {
    if (entries.size() > 1) row("entry", plain(member(entry, "name")));
    for (const char* key : {"inputs", "outputs", "saved", "guards", "cases"}) rows(entry, key, key);
    rows(entry, "fallbacks", "libtorch");
  }
  if (description.contains("weights_beside")) row("weights", "beside it, as safetensors");
  rows(description, "needs", "loads");
  const Json patterns = description.value("patterns", Json::object());
  const char* label = "patterns";
  for (const auto& [name, count] : patterns.items())
    row(std::exchange(label, ""), fmt::format("{} x{}", name, plain(count)));
  return text;
}

}  // namespace graphopt
