#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "elements.h"
#include "runtime/cuda/cudnn_graphs.h"
#include "stream.h"

namespace emulation {

using Addresses = std::vector<void*>;

// Plain loops, behind the checks that NVIDIA documents for any graph.
class LoopGraph final : public graphopt::runtime::cuda::CudnnGraph {
 public:
  explicit LoopGraph(std::function<void(const Addresses&)> loops) : loops_(std::move(loops)) {}

  [[nodiscard]] size_t workspace_bytes() const override { return kWorkspace; }

  void run(std::span<void* const> addresses, void* workspace, void* stream) const override {
    if (!is_aligned(workspace, 128) ||
        !std::ranges::all_of(addresses, [](void* at) { return is_aligned(at, 16); }))
      throw std::runtime_error("cuDNN failed: a misaligned address");
    const auto work = [loops = loops_, at = Addresses(addresses.begin(), addresses.end()),
                       workspace] {
      std::fill_n(static_cast<char*>(workspace), kWorkspace, -1);
      loops(at);
    };
    if (!enqueue(static_cast<cudaStream_t>(stream), work))
      throw std::runtime_error("cuDNN failed: a wrong stream");
  }

 private:
  static constexpr size_t kWorkspace = 1000;

  std::function<void(const Addresses&)> loops_;
};

}  // namespace emulation
