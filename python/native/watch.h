// Notices writes to a tensor, those that move no version counter too: a fused optimizer's, batch
// norm's, and those through .data, through NumPy, or to an inference tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace graphopt::python {

class Tripwire;

class Watch {
 public:
  explicit Watch(const at::Tensor& tensor);

  // Whether `tensor` lies where the watched one did, and holds what that held.
  [[nodiscard]] bool is_unchanged(const at::Tensor& tensor);

 private:
  // While this lives, no other storage can have its address.
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  const void* data_;
  int64_t version_;
  bool was_shared_;
  // Null if the memory can be written behind PyTorch's back. Each check then reads all of it.
  std::shared_ptr<Tripwire> tripwire_;
  size_t digest_ = 0;
};

}  // namespace graphopt::python
