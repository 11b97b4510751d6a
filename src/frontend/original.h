// A model's file as libtorch runs it, on real tensors. --verify compares with this, and so checks
// the reading of the file too.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

// The contents of a tensor, in row-major order; or of a number, which has no sizes.
struct Elements {
  std::vector<int64_t> sizes;
  std::vector<double> values;
};

class OriginalModel {
 public:
  virtual ~OriginalModel() = default;

  // Takes the graph's inputs that are arguments, and may write to them. Gives each leaf of the
  // result, and no elements for one that is no tensor or number. State carries over between calls.
  virtual std::vector<Elements> call(std::span<const DLTensor> arguments) = 0;
  // Nothing if the model has no tensor of that name.
  virtual std::optional<Elements> stored(const std::string& label) = 0;
};

}  // namespace graphopt

// `graph` was read from the file, and says how the arguments are nested.
extern "C" void graphopt_open_original(const std::filesystem::path& path,
                                       const graphopt::Graph& graph,
                                       std::unique_ptr<graphopt::OriginalModel>& model);
