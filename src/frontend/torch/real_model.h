// What running a .pt2 file and running TorchScript have in common.
#pragma once

#include <ATen/core/ivalue.h>

#include "frontend/original.h"
#include "frontend/torch/archive.h"

namespace graphopt::readers {

class RealModel : public OriginalModel {
 public:
  std::vector<Elements> call(std::span<const DLTensor> arguments) final;
  std::optional<Elements> stored(const std::string& label) final;

 private:
  // An integer argument is a 0-dim tensor. The result may be nested.
  virtual c10::IValue run(const std::vector<at::Tensor>& arguments) = 0;
  // None if there is no such tensor.
  virtual c10::IValue find(const std::string& label) = 0;
};

std::unique_ptr<RealModel> open_exported_program(const Archive& archive, const Graph& graph);
std::unique_ptr<RealModel> open_torchscript(const Archive& archive, const Graph& graph);

}  // namespace graphopt::readers
