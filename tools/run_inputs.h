// The tensors that `graphopt run` reads, makes up and writes.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graphopt/read.h"
#include "graphopt/run.h"

namespace graphopt::cli {

run::Tensors read_tensors(const std::filesystem::path& file);
std::string to_safetensors(const run::Tensors& tensors);

// As in "f32[2, 3]".
std::string type_of(const run::Tensor& tensor);
std::vector<double> elements_of(const run::Tensor& tensor);

// Makes up inputs. A size that one input's hint or tensor gives holds for all with its name.
class SeededInputs {
 public:
  SeededInputs(const graphopt_library& entry, const run::Tensors& given,
               const std::vector<ShapeHint>& hints, uint64_t seed);

  run::Tensor make(const graphopt_port& port);

 private:
  void learn(const graphopt_port& port, const run::Sizes& sizes);

  std::map<std::string, int64_t> named_sizes_;
  std::map<std::string, run::Sizes> hinted_;
  std::mt19937_64 random_;
};

}  // namespace graphopt::cli
