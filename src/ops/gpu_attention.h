// PyTorch's flash, efficient and cuDNN attention, which libtorch runs.
#pragma once

#include "graphopt/graph.h"

namespace graphopt::ops {

bool is_gpu_attention(const Op& op);
bool is_gpu_attention_backward(const Op& op);

// Efficient attention keeps its seed and offset on the host, unless a CUDA graph is being captured.
// These give their places among its results, and among its backward's arguments.
std::vector<size_t> results_on_host(const Op& op);
std::vector<size_t> arguments_on_host(const Call& call);

}  // namespace graphopt::ops
