#include "bridge/store.h"

#include <utility>

#include "bridge/cuda.h"
#include "bridge/operands.h"

namespace graphopt::bridge {
namespace {

// Whether its bytes are its elements, in the places where `wanted` has them.
bool lies_like(const at::Tensor& result, const at::Tensor& wanted) {
  if (!result.has_storage() || result.layout() != c10::kStrided || result.is_conj() ||
      result.is_neg() || result._is_zerotensor() ||
      result.key_set().has(c10::DispatchKey::Python) || result.dtype() != wanted.dtype() ||
      result.storage_offset() != 0 || result.numel() == 0)
    return false;
  for (int64_t dim = 0; dim < wanted.dim(); ++dim) {
    if (wanted.size(dim) > 1 && result.stride(dim) != wanted.stride(dim)) return false;
  }
  // Memory that PyTorch did not allocate, such as a NumPy array's, may have other owners.
  return result.storage().resizable() && result.storage().nbytes() == result.nbytes();
}

}  // namespace

}  // namespace graphopt::bridge

GraphoptTorchStore::GraphoptTorchStore(int count, c10::Device device,
                                       const GraphoptTorchOffer* offer)
    : device_(device),
      storages_(offer != nullptr ? *static_cast<std::vector<c10::Storage>*>(offer->held) : own_) {
  if (offer != nullptr) offer_ = *offer;
  storages_.resize(count);
}

void GraphoptTorchStore::receive(at::Tensor result, DLTensor destination, int held,
                                 bool may_stay_on_host) {
  using namespace graphopt::bridge;
  const at::Tensor wanted = borrow(destination);
  if ((result.device() == device_ || (may_stay_on_host && held >= 0)) &&
      lies_like(result, wanted)) {
    // Only without the tensor does the count tell whether the op has kept it.
    const c10::Storage storage = std::exchange(result, {}).storage();
    if (storage.use_count() == 1 && held >= 0) {
      static_cast<void>(storage.mutable_data());  // It ends any sharing by copy-on-write.
      storages_[held] = storage;
      return;
    }
    if (storage.use_count() == 1 && replace_callers(storage, destination)) return;
    result = tensor_over(storage, wanted.dtype(), wanted.sizes(), wanted.strides(), 0);
  }
  if (held >= 0) {
    storages_[held] = new_storage(wanted.storage().nbytes(), device_);
    destination.data = storages_[held].mutable_data();
  }
  borrow(destination).copy_(result);
}

bool GraphoptTorchStore::replace_callers(const c10::Storage& storage, const DLTensor& destination) {
  if (offer_.results == nullptr) return false;
  for (size_t i = 0;
       const at::Tensor& theirs : *static_cast<const std::vector<at::Tensor>*>(offer_.results)) {
    DLTensor& described = offer_.described[i++];
    if (!theirs.defined() || described.data != destination.data ||
        theirs.storage().nbytes() != storage.nbytes())
      continue;
    described.data = storage.mutable_data();
    theirs.storage().set_data_ptr_noswap(storage.set_data_ptr({}));
    return true;
  }
  return false;
}
