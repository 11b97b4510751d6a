#include "driver/weight_files.h"

#include "graphopt/read.h"
#include "import/weights.h"
#include "support/files.h"
#include "support/format.h"

namespace graphopt {
namespace fs = std::filesystem;
namespace {

fs::path weights_path(fs::path graph_file) { return graph_file.replace_extension(".safetensors"); }

}  // namespace

bool has_room_beside(const fs::path& graph_file) {
  std::error_code missing;
  return graph_file != "-" && !fs::is_other(fs::status(graph_file, missing));
}

void read_weights_beside(Graph& graph, const fs::path& graph_file) {
  if (!has_room_beside(graph_file)) graph.weights_id.clear();
  if (graph.weights_id.empty()) return;
  const fs::path path = weights_path(graph_file);
  if (std::error_code missing; !fs::exists(path, missing)) {
    fail("{}: its weights belong in {}, which is missing\n  help: keep the two files together",
         graph_file.string(), path.string());
  }
  const std::string file = read_file(path);
  if (weights_id_of(file).value_or(graph.weights_id) != graph.weights_id)
    fail("{} holds the weights of another graph than {}", path.string(), graph_file.string());
  in_context([&] { return path.string(); }, [&] { read_safetensors(graph, file); });
  graph.weights_id = identify_weights(graph);
}

void write_weights_beside(const Graph& graph, const fs::path& graph_file) {
  const fs::path path = weights_path(graph_file);
  std::error_code missing;
  if (path == graph_file || (fs::exists(path, missing) && !weights_id_of(read_file(path)))) {
    fail(
        "the weights would replace {}, which graphopt did not write\n  help: give the output "
        "another name",
        path.string());
  }
  replace_file(path, to_safetensors(graph));
}

}  // namespace graphopt
