// All that the routines ask of cuDNN. NVIDIA's frontend takes long to compile, so only
// cudnn_graphs.cpp includes it.
#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "runtime/cuda/float_type.h"

namespace graphopt::runtime::cuda {

// Its first element lies at a multiple of 16 bytes. Without sizes, it is absent.
struct CudnnTensor {
  std::vector<int64_t> sizes, strides;

  auto operator<=>(const CudnnTensor&) const = default;
};

// cuDNN relates three tensors, y = x * w, and computes any one from the other two.
struct CudnnConvolution {
  enum Role : uint8_t { X, W, Y };

  Float type;
  Role result;
  std::array<CudnnTensor, 3> tensors;  // with two or three spatial dims
  std::vector<int64_t> stride, dilation, padding;
  bool allows_tf32, is_deterministic;

  auto operator<=>(const CudnnConvolution&) const = default;
};

// Each tensor has four dims. With a GradOut, it computes the gradients instead of the output.
struct CudnnAttention {
  enum Role : uint8_t {
    Query,
    Key,
    Value,
    Mask,
    Seed,
    Offset,
    Out,
    Logsumexp,
    GradOut,
    GradQuery,
    GradKey,
    GradValue,
    Roles
  };

  Float
      type;  // of all but the logsumexp, which is f32, and dropout's seed and offset, which are i64
  std::array<CudnnTensor, Roles> tensors;
  float scale, dropout;
  bool is_causal, is_deterministic;

  [[nodiscard]] bool has(Role role) const { return !tensors[role].sizes.empty(); }
  auto operator<=>(const CudnnAttention&) const = default;
};

// Threads may share one.
class CudnnGraph {
 public:
  CudnnGraph() = default;
  CudnnGraph(const CudnnGraph&) = delete;
  CudnnGraph& operator=(const CudnnGraph&) = delete;
  virtual ~CudnnGraph() = default;

  [[nodiscard]] virtual size_t workspace_bytes() const = 0;
  // `addresses` go by role, and are null for absent tensors.
  virtual void run(std::span<void* const> addresses, void* workspace, void* stream) const = 0;
};

// Null if cuDNN has no engine for it. Equal problems on one GPU share a graph.
std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnConvolution& problem, int gpu);
std::shared_ptr<const CudnnGraph> cudnn_graph(const CudnnAttention& problem, int gpu);

}  // namespace graphopt::runtime::cuda
