#include "watch.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/COW.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <string_view>
#include <vector>

#include "torch_versions.h"

namespace graphopt::python {

// A storage in the copy-on-write state, with no twin. PyTorch ends that state, without a copy,
// whenever it hands out a pointer that could be written through.
class Tripwire {
 public:
  explicit Tripwire(c10::StorageImpl& storage) {
    mark_copy_on_write(storage);
    context_ = storage.data_ptr().get_context();
  }

  [[nodiscard]] bool holds(const c10::StorageImpl& storage) const {
    return !is_replaced_ && c10::impl::cow::is_cow_data_ptr(storage.data_ptr()) &&
           storage.data_ptr().get_context() == context_;
  }
  // Setting a new tripwire on the storage hides the write from all who still hold this one.
  void replace() { is_replaced_ = true; }

 private:
  const void* context_;
  std::atomic<bool> is_replaced_ = false;
};

namespace {

// Never destroyed, because tensors may outlive every static object.
struct Registry {
  static Registry& instance() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::recursive_mutex mutex;
  std::map<const c10::StorageImpl*, std::weak_ptr<Tripwire>> tripwires;
  size_t size_after_sweep = 0;
  std::multimap<void*, c10::DataPtr> adopted;
};

// As safetensors and torch.load(mmap=True) map their files, so that no other process writes there.
bool is_in_private_file_mapping(const void* data) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::string offset;
    std::string device;
    std::string inode;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions >> offset >>
        device >> inode;
    if (begin <= address && address < end) return permissions.ends_with('p') && inode != "0";
  }
  return false;
}

// As from_numpy, frombuffer and from_dlpack make: the memory's owner can write to it at any time.
bool wraps_foreign_memory(const c10::DataPtr& data) {
  static const c10::DeleterFnPtr deleter = c10::InefficientStdFunctionContext::makeDataPtr(
                                               nullptr, [](void*) {}, c10::kCPU)
                                               .get_deleter();
  return data.get_deleter() == deleter || data.get_context() == nullptr;
}

// A NumPy array makes its storage not resizable, and holds it through a tensor of its own.
bool may_have_numpy_array(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const bool has_python_object =
      storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  const size_t known = 1 + (tensor.is_view() ? 1 : 0) + (has_python_object ? 1 : 0);
  return !storage.resizable() && storage.use_count() > known;
}

// Copy-on-write takes only a pointer that is its own context, so the real one is kept aside.
void adopt(c10::StorageImpl& storage) {
  const auto release = [](void* data) {
    c10::DataPtr real;
    Registry& registry = Registry::instance();
    const std::scoped_lock lock(registry.mutex);
    real = std::move(registry.adopted.extract(data).mapped());
  };
  void* data = storage.mutable_data();
  Registry::instance().adopted.emplace(data,
                                       storage.set_data_ptr({data, data, release, c10::kCPU}));
}

std::shared_ptr<Tripwire> set_tripwire(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  if (storage.data() == nullptr || may_have_numpy_array(tensor)) return nullptr;
  Registry& registry = Registry::instance();
  const std::scoped_lock lock(registry.mutex);
  if (!c10::impl::cow::has_simple_data_ptr(storage) &&
      !c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) {
    if (!tensor.is_cpu() || wraps_foreign_memory(storage.data_ptr()) ||
        !is_in_private_file_mapping(storage.data()))
      return nullptr;
    adopt(storage);
  }
  if (registry.tripwires.size() > 2 * registry.size_after_sweep) {
    std::erase_if(registry.tripwires, [](const auto& entry) { return entry.second.expired(); });
    registry.size_after_sweep = registry.tripwires.size();
  }
  std::weak_ptr<Tripwire>& latest = registry.tripwires[&storage];
  if (std::shared_ptr<Tripwire> earlier = latest.lock()) {
    if (earlier->holds(storage)) return earlier;
    earlier->replace();
  }
  auto tripwire = std::make_shared<Tripwire>(storage);
  latest = tripwire;
  return tripwire;
}

size_t digest_of(const at::Tensor& tensor) {
  constexpr size_t kPiece = size_t{1} << 18;  // enough work to wake a thread for
  const std::string_view bytes(
      static_cast<const char*>(tensor.const_data_ptr()),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.element_size()));
  const std::hash<std::string_view> hash;
  std::vector<size_t> pieces((bytes.size() + kPiece - 1) / kPiece);
  at::parallel_for(0, std::ssize(pieces), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pieces[i] = hash(bytes.substr(i * kPiece, kPiece));
  });
  return hash({reinterpret_cast<const char*>(pieces.data()), pieces.size() * sizeof(size_t)});
}

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

Watch::Watch(const at::Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()),
      data_(tensor.const_data_ptr()),
      version_(version_of(tensor)),
      was_shared_(may_have_numpy_array(tensor)),
      tripwire_(set_tripwire(tensor)) {
  if (!tripwire_ && tensor.is_cpu()) digest_ = digest_of(tensor);
}

bool Watch::is_unchanged(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  if (storage != storage_._unsafe_get_target() || data_ != tensor.const_data_ptr() ||
      version_ != version_of(tensor))
    return false;
  if (tripwire_) return tripwire_->holds(*storage);
  // On a GPU, reading the weights would cost about as much as freezing them again.
  if (!tensor.is_cpu() || digest_ != digest_of(tensor)) return false;
  // What looked like a NumPy array, such as a state dict's entry, may be gone by now.
  if (was_shared_ && !may_have_numpy_array(tensor)) {
    was_shared_ = false;
    tripwire_ = set_tripwire(tensor);
  }
  return true;
}

}  // namespace graphopt::python
