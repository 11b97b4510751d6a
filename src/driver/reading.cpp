#include <dlfcn.h>

#include "driver/specialization.h"
#include "driver/weight_files.h"
#include "graphopt/json.h"
#include "graphopt/read.h"
#include "graphopt/text.h"
#include "readers/readers.h"
#include "support/encoding.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace {

constexpr std::string_view kZipMagic = "PK\x03\x04";
constexpr char kPickleMagic = '\x80';

std::unique_ptr<Graph> read_archive(const std::filesystem::path& path, const std::string& name,
                                    const ReadOptions& options, std::shared_ptr<OpTable> ops) {
  static const auto read = reinterpret_cast<decltype(&graphopt_read_archive)>(
      dlsym(load_companion("libgraphopt_readers.so"), "graphopt_read_archive"));
  auto graph = std::make_unique<Graph>(ops);
  ReadOptions rest = options;
  in_context([&] { return name; }, [&] { read(path, rest, ops, graph); });
  return rest.shapes.empty() ? std::move(graph) : specialize(*graph, rest.shapes, ops);
}

std::unique_ptr<Graph> read_text(const std::string& text, const std::filesystem::path& path,
                                 const std::string& name, std::shared_ptr<OpTable> ops) {
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string::npos) fail("{}: the file is empty", name);
  const bool is_json = text[start] == '{' || text[start] == '[' || path.extension() == ".json";
  return is_json ? parse_json(text, std::move(ops), name) : parse_text(text, std::move(ops), name);
}

}  // namespace

std::unique_ptr<Graph> read_graph(const std::filesystem::path& path, const ReadOptions& options,
                                  std::shared_ptr<OpTable> ops) {
  const std::string name = path == "-" ? "<stdin>" : path.string();
  if (file_starts_with(path, kZipMagic)) return read_archive(path, name, options, std::move(ops));
  std::string bytes = read_user_file(path);
  if (bytes.starts_with(kZipMagic)) {  // from a pipe, in which libtorch cannot seek
    const TemporaryDirectory folder;
    write_file(folder.path() / "archive", bytes);
    return read_archive(folder.path() / "archive", name, options, ops);
  }
  if (bytes.starts_with(kPickleMagic)) {
    fail("{}: this is a pickle, which holds no graph\n  help: {}", name, kHowToSave);
  }
  std::unique_ptr<Graph> graph = read_text(decode_text(std::move(bytes)), path, name, ops);
  read_weights_beside(*graph, path);
  return options.shapes.empty() ? std::move(graph) : specialize(*graph, options.shapes, ops);
}

}  // namespace graphopt
