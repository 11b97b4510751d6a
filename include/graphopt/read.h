// Reads a graph from a file of any format that graphopt knows. See docs/import.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

/// The sizes of one input.
struct ShapeHint {
  /// Without a name it is fixed at `value`. With one it is symbolic, and `value` is its example.
  struct Size {
    std::string name;
    std::optional<int64_t> value;
  };

  std::string input;  ///< a name, or a position among the model's own arguments
  std::vector<Size> sizes;
  std::optional<DType> dtype;
  std::optional<DimOrder> order;  ///< of the dims in memory

  /// Reads what --shape takes, such as "0=Nx3xH~224xW~224:f32:channels_last".
  static ShapeHint parse(std::string_view text);
};

std::string to_string(const ShapeHint& hint);

struct ReadOptions {
  std::vector<ShapeHint> shapes;
  /// Ops such as "aten.linear", which a .pt2 or TorchScript file has whole, and which stay so.
  std::vector<std::string> keep;
};

/// Reads JSON, the text form, a .pt2 archive or TorchScript, whichever the file holds; "-" is
/// standard input. Loading TorchScript runs code from the file.
std::unique_ptr<Graph> read_graph(const std::filesystem::path& path,
                                  const ReadOptions& options = {},
                                  std::shared_ptr<OpTable> ops = standard_ops());

/// The inputs' stored weights as a safetensors file, by label.
std::string to_safetensors(const Graph& graph);

}  // namespace graphopt
