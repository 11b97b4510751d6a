#include "saved.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

namespace graphopt::python {
namespace {

size_t bytes_of(const DLTensor& type) {
  return at::detail::computeStorageNbytes(sizes_of(type), strides_of(type), type.dtype.bits / 8);
}

// Small integer tensors are the keys of random draws, or counts. Eager saves no such tensors, so
// hooks are not shown them.
bool is_key(const DLTensor& type) {
  constexpr size_t kLargestKey = 64;  // bytes; too few for offloading to be worth while
  return (type.dtype.code == kDLInt || type.dtype.code == kDLUInt) && bytes_of(type) <= kLargestKey;
}

// Whether holding only the saved values is worth copying them twice.
bool holds_little(const Library& library, const Plan& plan) {
  if (library.abi().has_checkpoints == 0) return false;
  size_t bytes = 0;
  for (const DLTensor& value : library.values_in_arena(plan)) bytes += bytes_of(value);
  return 2 * bytes <= library.arena_bytes(plan);
}

// Its use count tells whether any call still needs an arena for its backward: each call whose
// values have moved out holds a copy until then.
const std::shared_ptr<void>& arena_queue() {
  static const std::shared_ptr<void> queue = std::make_shared<char>();
  return queue;
}

void check_sizes(const at::Tensor& unpacked, c10::IntArrayRef sizes) {
  TORCH_CHECK(unpacked.defined() && unpacked.sizes() == sizes,
              "a saved-tensor hook was given a tensor of sizes ", sizes, ", but gave back another");
}

}  // namespace

bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

SavedValues::SavedValues(const Library& library, const Plan& plan, const Arena& arena,
                         const Tensors& ports)
    : device_(arena.memory.device()), header_(arena.record) {
  const bool has_hooks = has_saved_tensor_hooks();
  for (const at::Tensor& port : has_hooks ? std::span(ports) : std::span<const at::Tensor>()) {
    port_layouts_.push_back({port.scalar_type(), port.device(), c10::DimVector(port.sizes()),
                             c10::DimVector(port.strides()), port.storage_offset()});
  }
  for (size_t next = 0; const graphopt_port& input : has_hooks ? library.inputs() : Ports()) {
    if (input.flags & GRAPHOPT_MUTATED_IN_BACKWARD) port_layouts_[next].written = ports[next];
    if (input.flags & GRAPHOPT_SAVED) ++next;
  }
  if (library.abi().abi_version >= GRAPHOPT_ABI_LISTS_SAVED &&
      (has_hooks || holds_little(library, plan))) {
    move_out(library, plan, arena.memory);
  } else {
    variables_.emplace_back(arena.memory, false);
  }
}

void SavedValues::move_out(const Library& library, const Plan& plan, const at::Tensor& arena) {
  const at::NoGradGuard no_grad;
  has_moved_out_ = true;
  if (!library.is_for_gpu()) {
    header_ = header_memory(plan->header_bytes);
    std::memcpy(header_.data(), arena.const_data_ptr(), plan->header_bytes);
  }
  variables_.reserve(library.abi().saved_count);
  for (const DLTensor& type : library.values_in_arena(plan)) {
    const at::Tensor value = tensor_over(arena.storage(), type);
    const at::Tensor copy = tensor_over(new_storage(bytes_of(type), device_), value.scalar_type(),
                                        value.sizes(), value.strides(), 0)
                                .copy_(value);
    if (is_key(type)) {
      keys_.push_back(copy);
    } else {
      variables_.emplace_back(copy, false);
    }
  }
  awaits_arena_ = arena_queue();
}

at::Tensor SavedValues::move_in(const Library& library, Tensors values) const {
  const Plan plan = library.resume(header_.data());
  const at::Tensor arena = allocate_bytes(library.arena_bytes(plan), device_);
  if (!library.is_for_gpu())
    std::memcpy(arena.mutable_data_ptr(), header_.data(), plan->header_bytes);
  auto next_value = values.begin();
  auto next_key = keys_.begin();
  for (const DLTensor& type : library.values_in_arena(plan)) {
    const at::Tensor value = is_key(type) ? *next_key++ : std::exchange(*next_value++, {});
    check_sizes(value, sizes_of(type));
    tensor_over(arena.storage(), type).copy_(value);
  }
  return arena;
}

SavedValues::Taken SavedValues::take(const Library& library, bool is_last_run) {
  const std::scoped_lock lock(mutex_);
  Tensors values;
  values.reserve(variables_.size());
  for (const auto& variable : variables_) values.push_back(variable.unpack());
  if (is_last_run) drop();
  // A copy, since backward marks the record as consumed, and may run again.
  auto record = library.is_for_gpu() ? header_ : std::vector<uint64_t>();
  if (has_moved_out_) {
    // While other calls wait for an arena, this one must go back to the pool for them.
    return {{move_in(library, std::move(values)), std::move(record)},
            arena_queue().use_count() == 1};
  }
  const at::Tensor& arena = values.front();
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(arena.const_data_ptr()) % GRAPHOPT_ARENA_ALIGNMENT == 0;
  if (is_last_run && is_aligned && arena.device() == device_ && arena.is_contiguous() &&
      arena.storage().use_count() == 1 && arena.use_count() == 1)
    return {{arena, std::move(record)}, true};
  return {{allocate_bytes(arena.numel(), device_).copy_(arena), std::move(record)}, false};
}

at::Tensor SavedValues::as_it_was(size_t port, const at::Tensor& unpacked) const {
  if (port_layouts_.empty()) return unpacked;
  const auto& [dtype, device, sizes, strides, offset, written] = port_layouts_.at(port);
  if (written.defined()) return written;
  check_sizes(unpacked, sizes);
  if (is_plain(unpacked) && unpacked.scalar_type() == dtype && unpacked.device() == device &&
      unpacked.strides() == c10::IntArrayRef(strides) && unpacked.storage_offset() == offset)
    return unpacked;
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype), offset);
  const at::Tensor restored =
      tensor_over(new_storage(bytes, device), dtype, sizes, strides, offset);
  // copy_ refuses to write an expanded dim, all of whose elements are one.
  at::Tensor target = restored;
  at::Tensor source = unpacked.layout() == c10::kStrided ? unpacked : unpacked.to_dense();
  for (int64_t dim = 0; dim < restored.dim(); ++dim) {
    if (strides[dim] != 0 || sizes[dim] <= 1) continue;
    target = target.narrow(dim, 0, 1);
    source = source.narrow(dim, 0, 1);
  }
  target.copy_(source);
  return restored;
}

void SavedValues::drop() {
  for (auto& variable : variables_) variable.reset_data();
  awaits_arena_.reset();
}

void SavedValues::release() {
  const std::scoped_lock lock(mutex_);
  drop();
}

}  // namespace graphopt::python
