#pragma once

#include "graphopt/op.h"

namespace graphopt::ops {

// Whether the op's routine exists only for the CPU. The CUDA target leaves such an op to libtorch.
inline bool has_only_a_cpu_routine(const Op& op) {
  const std::string_view family = op.family();
  return family == "aten._int_mm" || family == "aten._grouped_mm" || family == "aten.topk" ||
         family == "aten._embedding_bag" || family == "aten._embedding_bag_forward_only";
}

}  // namespace graphopt::ops
