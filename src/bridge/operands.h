// A library's memory as the tensors that an op is given.
#pragma once

#include <ATen/core/Tensor.h>
#include <dlpack/dlpack.h>

#include <span>
#include <vector>

namespace graphopt::bridge {

c10::Device device_of(DLDevice device);

at::Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, size_t offset);

// A tensor over the caller's memory, or over none on the Meta device.
at::Tensor borrow(const DLTensor& tensor, bool is_meta = false);

// An op may keep an operand, in a log or in an exception's traceback, while the library goes on to
// reuse its memory. So a borrowed tensor that is kept gets a copy of the data when this ends. That
// cannot move a NumPy array, so with `owners`, the tensors are real ones from the start: views of
// those, or copies. One that lies in a storage of `held`, which may be empty, is a view of that.
class Operands {
 public:
  Operands(std::span<const DLTensor> memory, const std::vector<at::Tensor>* owners,
           std::span<const c10::Storage* const> held);
  Operands(const Operands&) = delete;
  Operands& operator=(const Operands&) = delete;
  ~Operands();

  [[nodiscard]] const std::vector<at::Tensor>& tensors() const { return tensors_; }
  // Puts what the op wrote into the library's memory. Throws if it changed more than elements.
  void write_back(const std::vector<bool>& is_written) const;

 private:
  std::span<const DLTensor> memory_;
  bool are_real_;
  std::vector<at::Tensor> tensors_;
  std::vector<const void*> first_elements_;
};

}  // namespace graphopt::bridge
