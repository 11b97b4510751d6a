#include "bridge/operands.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/strides.h>

#include "bridge/dtypes.h"

namespace graphopt::bridge {
namespace {

at::Tensor bytes_of(const c10::Storage& storage) {
  return tensor_over(storage, caffe2::TypeMeta::Make<uint8_t>(),
                     {static_cast<int64_t>(storage.nbytes())}, {1}, 0);
}

at::Tensor view_of(const c10::Storage& storage, const DLTensor& tensor) {
  const auto dtype = c10::scalarTypeToTypeMeta(to_torch(tensor.dtype));
  const auto bytes =
      static_cast<const char*>(tensor.data) - static_cast<const char*>(storage.data());
  return tensor_over(storage, dtype, {tensor.shape, tensor.shape + tensor.ndim},
                     {tensor.strides, tensor.strides + tensor.ndim}, bytes / dtype.itemsize());
}

// With the same strides, in storage that PyTorch owns.
at::Tensor made_real(const at::Tensor& borrowed, const std::vector<at::Tensor>& owners) {
  const auto over = [&](const c10::Storage& storage, size_t offset) {
    return tensor_over(storage, borrowed.dtype(), borrowed.sizes(), borrowed.strides(), offset);
  };
  const auto first = reinterpret_cast<uintptr_t>(borrowed.const_data_ptr());
  for (const at::Tensor& owner : owners) {
    if (!owner.defined()) continue;
    const c10::Storage& storage = owner.storage();
    const size_t offset = first - reinterpret_cast<uintptr_t>(storage.data());
    if (offset < storage.nbytes() && offset % borrowed.itemsize() == 0 &&
        at::detail::computeStorageNbytes(borrowed.sizes(), borrowed.strides(), borrowed.itemsize(),
                                         offset / borrowed.itemsize()) <= storage.nbytes())
      return over(storage, offset / borrowed.itemsize());
  }
  const c10::Storage& source = borrowed.storage();
  const c10::Storage copy({}, static_cast<int64_t>(source.nbytes()), source.allocator(),
                          /*resizable=*/true);
  bytes_of(copy).copy_(bytes_of(source));
  return over(copy, borrowed.storage_offset());
}

}  // namespace

at::Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, size_t offset) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  auto result = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, dtype);
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return result;
}

c10::Device device_of(DLDevice device) {
  if (device.device_type != kDLCUDA) return c10::kCPU;
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

at::Tensor borrow(const DLTensor& tensor, bool is_meta) {
  if (tensor.ndim < 0) return {};
  const c10::Device device = is_meta ? c10::kMeta : device_of(tensor.device);
  const auto dtype = c10::scalarTypeToTypeMeta(to_torch(tensor.dtype));
  const c10::IntArrayRef sizes(tensor.shape, tensor.ndim);
  const c10::DimVector strides = tensor.strides != nullptr
                                     ? c10::DimVector(tensor.strides, tensor.strides + tensor.ndim)
                                     : c10::contiguous_strides(sizes);
  // An offset that is not a whole number of elements can only go into the pointer.
  const size_t offset = tensor.byte_offset / dtype.itemsize();
  void* data =
      is_meta ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset % dtype.itemsize();
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, dtype.itemsize(), offset);
  c10::Storage storage({}, bytes, c10::DataPtr(data, device), c10::GetAllocator(device.type()));
  return tensor_over(std::move(storage), dtype, sizes, strides, offset);
}

Operands::Operands(std::span<const DLTensor> memory, const std::vector<at::Tensor>* owners,
                   std::span<const c10::Storage* const> held)
    : memory_(memory), are_real_(owners != nullptr) {
  tensors_.reserve(memory.size());
  first_elements_.reserve(memory.size());
  for (const DLTensor& operand : memory) {
    const c10::Storage* own = held.empty() ? nullptr : held[tensors_.size()];
    at::Tensor& tensor =
        tensors_.emplace_back(own != nullptr ? view_of(*own, operand) : borrow(operand));
    if (own == nullptr && owners != nullptr && tensor.defined())
      tensor = made_real(tensor, *owners);
    first_elements_.push_back(tensor.defined() ? tensor.const_data_ptr() : nullptr);
  }
}

Operands::~Operands() {  // NOLINT(bugprone-exception-escape): only if memory has run out
  for (const at::Tensor& tensor : tensors_) {
    if (are_real_ || !tensor.defined()) continue;
    const c10::Storage& storage = tensor.storage();
    const bool is_borrowed = !storage.resizable() && storage.data_ptr().get_context() == nullptr;
    if (is_borrowed && (tensor.use_count() > 1 || storage.use_count() > 1))
      storage.set_data_ptr(storage.allocator()->clone(storage.data(), storage.nbytes()));
  }
}

void Operands::write_back(const std::vector<bool>& is_written) const {
  for (size_t i = 0; i < tensors_.size(); ++i) {
    const at::Tensor& tensor = tensors_[i];
    if (!is_written[i] || !tensor.defined()) continue;
    const at::Tensor original = borrow(memory_[i]);
    TORCH_CHECK(tensor.const_data_ptr() == first_elements_[i] &&
                    tensor.dtype() == original.dtype() && tensor.sizes() == original.sizes() &&
                    tensor.strides() == original.strides(),
                "it changed the storage, sizes or strides of an argument, which is not supported");
    if (first_elements_[i] != original.const_data_ptr()) original.copy_(tensor);
  }
}

}  // namespace graphopt::bridge
