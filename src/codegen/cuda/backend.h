#pragma once

#include <memory>

#include "codegen/backend.h"

namespace graphopt::cuda {

struct Options {
  std::string arch;  // see toolchain.h
  bool tf32_products = false;
  bool tf32_convolutions = false;
  bool deterministic = false;  // in scatters and attention
  bool deterministic_convolutions = false;
  bool replays = false;
};

std::unique_ptr<Backend> make_backend(Options options);

}  // namespace graphopt::cuda
