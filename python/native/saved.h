// What a forward call leaves for its backward, apart from inputs and outputs.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "library.h"
#include "tensors.h"

namespace graphopt::python {

bool has_saved_tensor_hooks();

// Usually this is the call's whole arena. Under saved-tensor hooks, and where checkpointing leaves
// little to hold, the saved values are copied into tensors of their own and the arena is freed.
class SavedValues {
 public:
  // `plan` has the sizes that forward ended with. `ports` are the tensors that the caller saves.
  SavedValues(const Library& library, const Plan& plan, const Arena& arena, const Tensors& ports);

  struct Taken {
    Arena arena;
    bool may_lend;  // to the gradients, which then keep all of it allocated
  };
  // An arena for backward to overwrite. On the last run, nothing stays saved.
  Taken take(const Library& library, bool is_last_run);
  // A hook may give a tensor back with other strides, in another dtype or on another device.
  [[nodiscard]] at::Tensor as_it_was(size_t port, const at::Tensor& unpacked) const;
  void release();

 private:
  struct Layout {
    at::ScalarType dtype;
    c10::Device device;
    c10::DimVector sizes;
    c10::DimVector strides;
    int64_t offset;
    at::Tensor written;  // the tensor itself, if backward writes to it
  };

  void move_out(const Library& library, const Plan& plan, const at::Tensor& arena);
  at::Tensor move_in(const Library& library, Tensors values) const;
  void drop();

  std::mutex mutex_;
  std::vector<torch::autograd::SavedVariable> variables_;  // the arena, or the saved values
  std::vector<Layout> port_layouts_;                       // only under hooks
  c10::Device device_;
  std::vector<uint64_t> header_;  // on a GPU, or if the values have moved out
  bool has_moved_out_ = false;
  Tensors keys_;
  std::shared_ptr<void> awaits_arena_;
};

}  // namespace graphopt::python
