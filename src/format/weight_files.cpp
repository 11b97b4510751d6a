#include "format/weight_files.h"

#include "format/weights.h"
#include "support/file_kinds.h"
#include "support/files.h"
#include "support/format.h"
#include "support/outputs.h"

namespace graphopt {
namespace fs = std::filesystem;

fs::path weights_path(fs::path graph_file) { return graph_file.replace_extension(".safetensors"); }

fs::path read_weights_beside(Graph& graph, const fs::path& graph_file) {
  if (is_stream(graph_file)) graph.weights_id.clear();
  if (graph.weights_id.empty()) return {};
  fs::path path = weights_path(graph_file);
  if (std::error_code missing; !fs::exists(path, missing)) {
    fail("{}: its weights belong in {}, which is missing\n  help: keep the two files together",
         graph_file.string(), path.string());
  }
  check_kind(path, kind_of_file(path), {FileKind::Safetensors},
             {"a safetensors file", "write the weights with safetensors.torch.save_file"});
  const SharedBytes file = map_file(path);
  const auto where = [&] { return path.string(); };
  const auto id = in_context(where, [&] { return weights_id_of(file.view); });
  if (id && *id != graph.weights_id)
    fail("{} holds the weights of another graph than {}", path.string(), graph_file.string());
  in_context(where, [&] { read_safetensors(graph, file.view, evict); });
  graph.weights_id = identify_weights(graph);
  return path;
}

bool adopt_weights_file(Graph& graph, const fs::path& file) {
  if (kind_of_file(file) != FileKind::Safetensors) return false;
  const SharedBytes bytes = map_file(file);
  if (!holds_weights_of(graph, bytes.view)) return false;
  graph.weights_id = weights_id_of(bytes.view).value_or(graph.weights_id);
  return true;
}

void check_replaceable(const Graph& graph, const fs::path& file) {
  if (std::error_code missing; !fs::exists(file, missing)) return;
  if (kind_of_file(file) == FileKind::Safetensors && is_unedited(graph, map_file(file).view))
    return;
  fail(
      "the weights would replace {}, which graphopt did not write, or which was changed since\n"
      "  help: give the output another name, or remove that file",
      file.string());
}

}  // namespace graphopt
