#include "frontend/reading.h"

#include <utility>

#include "format/weight_files.h"
#include "frontend/archive_reader.h"
#include "frontend/cases.h"
#include "frontend/specialization.h"
#include "graphopt/json.h"
#include "graphopt/read.h"
#include "graphopt/text.h"
#include "ir/lexer.h"
#include "libtorch/parts.h"
#include "support/encoding.h"
#include "support/file_kinds.h"
#include "support/format.h"

namespace graphopt {
namespace {

void check_holds_graph(const std::filesystem::path& path, FileKind kind) {
  check_kind(path, kind, {FileKind::Json, FileKind::Zip}, {"a graph", kHowToSave});
}

std::unique_ptr<Graph> read_archive(const std::filesystem::path& path, const std::string& name,
                                    const ReadOptions& options, std::shared_ptr<OpTable> ops) {
  static const auto read = reinterpret_cast<decltype(&graphopt_read_archive)>(
      libtorch::readers_function("graphopt_read_archive"));
  auto graph = std::make_unique<Graph>(ops);
  ReadOptions rest = options;
  in_context([&] { return name; }, [&] { read(path, rest, ops, graph); });
  return rest.shapes.empty() ? std::move(graph) : specialize(*graph, rest.shapes, ops);
}

bool holds_json(const std::string& text, const std::filesystem::path& path,
                const std::string& name) {
  const Lexer start(text, name);
  if (start.at_end())
    fail("{}: the file is empty, or has only comments\n  help: {}", name, kHowToSave);
  return start.at("{") || start.at("[") || path.extension() == ".json";
}

}  // namespace

Model read_model(const std::filesystem::path& path, const ReadOptions& options,
                 std::shared_ptr<OpTable> ops) {
  const std::string name = name_of_input(path);
  Model model;
  const FileKind kind = kind_of_file(path);
  check_holds_graph(path, kind);
  std::string bytes;
  if (kind == FileKind::Zip) {
    model.archive = path;
  } else {
    bytes = read_user_file(path);
    check_holds_graph(path, kind_of_bytes(bytes));
  }
  if (kind_of_bytes(bytes) == FileKind::Zip) {  // from a pipe, in which libtorch cannot seek
    model.copy = std::make_unique<TemporaryDirectory>();
    model.archive = model.copy->path() / "archive";
    write_file(model.archive, bytes);
  }
  if (!model.archive.empty()) {
    model.graph = read_archive(model.archive, name, options, std::move(ops));
    return model;
  }
  const std::string text = decode_text(std::exchange(bytes, {}), name);
  const bool is_json = holds_json(text, path, name);
  model.graph = is_json ? parse_json(text, ops, name) : parse_text(text, ops, name);
  model.weights = read_weights_beside(*model.graph, path);
  if (is_json) read_cases(model, text, name);
  if (!options.shapes.empty()) specialize_cases(model, options.shapes);
  return model;
}

std::unique_ptr<Graph> read_graph(const std::filesystem::path& path, const ReadOptions& options,
                                  std::shared_ptr<OpTable> ops) {
  return read_model(path, options, std::move(ops)).graph;
}

}  // namespace graphopt
