#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "graphopt/read.h"
#include "support/files.h"

namespace graphopt {

// A graph, and the files that it came from.
struct Model {
  std::unique_ptr<Graph> graph;
  std::vector<std::unique_ptr<Graph>> cases;  // for sizes that `graph` refuses
  std::filesystem::path archive;              // the .pt2 or TorchScript file, if it was one
  std::filesystem::path weights;              // the safetensors file, if one was read
  std::unique_ptr<TemporaryDirectory> copy;   // holds `archive` if that came through a pipe
};

// As read_graph.
Model read_model(const std::filesystem::path& path, const ReadOptions& options,
                 std::shared_ptr<OpTable> ops);

}  // namespace graphopt
