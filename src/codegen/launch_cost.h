#pragma once

#include "codegen/kernel.h"

namespace graphopt {

// What a profile divides by a launch's time.
struct LaunchCost {
  Sym flops;  // of products, convolutions and attention, as if nothing were skipped
  Sym bytes;  // read and written, if each element were moved once
};

LaunchCost cost_of(const Launch& launch, const std::vector<Buffer>& buffers);

}  // namespace graphopt
