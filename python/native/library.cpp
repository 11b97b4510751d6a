#include "library.h"

#include <ATen/Context.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "frozen.h"
#include "pool.h"
#include "support/eviction.h"

namespace graphopt::python {
namespace {

std::atomic<int> libraries_loaded = 0;

void check(graphopt_status status, const graphopt_error& error) {
  if (status == GRAPHOPT_OK) return;
  {
    // An exception in a custom op's Python code is still pending on this thread.
    const pybind11::gil_scoped_acquire gil;
    if (PyErr_Occurred() != nullptr) throw pybind11::error_already_set();
  }
  if (status == GRAPHOPT_BAD_ARGUMENT) throw Refusal(error.message);
  TORCH_CHECK_INDEX(status != GRAPHOPT_BAD_INDEX, error.message);
  TORCH_CHECK(false, error.message);
}

}  // namespace

Library::Library(const std::string& path)
    : frozen_weights_(std::make_unique<FrozenWeights>()),
      packed_weights_(std::make_shared<PackedWeights>()) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(handle, dlerror());
  handle_.reset(handle, dlclose);
  const auto entry =
      reinterpret_cast<graphopt_entry_function>(dlsym(handle_.get(), GRAPHOPT_ENTRY_NAME));
  TORCH_CHECK(entry, "it is not a library that graphopt compiled");
  abi_ = entry();
  TORCH_CHECK(abi_ && abi_->abi_version >= GRAPHOPT_ABI_VERSION, "its ABI version is unknown");
  TORCH_CHECK(abi_->device_type == kDLCPU || is_for_gpu(), "its kind of device is unknown");
  // Queued work and CUDA graphs may outlive this object, so a GPU's kernels are never unloaded.
  if (is_for_gpu()) dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  // `prepare` fails on a CPU that lacks the library's instructions, before it looks at its
  // arguments.
  graphopt_error error;
  TORCH_CHECK(abi_->prepare(nullptr, nullptr, &error) != GRAPHOPT_FAILED, error.message);
  lend_ = reinterpret_cast<decltype(lend_)>(dlsym(handle_.get(), "graphopt_torch_lend"));
  offer_ = reinterpret_cast<decltype(offer_)>(dlsym(handle_.get(), "graphopt_torch_offer"));
  map_image(path);
  find_weights();
  ++libraries_loaded;
}

Library::Library(const Library& other)
    : handle_(other.handle_),
      image_(other.image_),
      image_bytes_(other.image_bytes_),
      lend_(other.lend_),
      offer_(other.offer_),
      abi_(other.abi_),
      beside_(other.beside_),
      weights_(other.weights_),
      frozen_weights_(std::make_unique<FrozenWeights>()),
      packed_weights_(std::make_shared<PackedWeights>()) {
  ++libraries_loaded;
}

Library::Library(const Library& other, int entry) : Library(other) {
  TORCH_CHECK_INDEX(entry >= 0 && entry < entry_count(), "there is no entry point ", entry);
  if (has_instances()) abi_ = abi_->entries[entry];
  packed_weights_ = other.packed_weights_;
  find_weights();
}

void Library::find_weights() {
  weights_.clear();
  if (abi_->weights != nullptr) weights_.assign(abi_->weights, abi_->weights + abi_->input_count);
  if (!beside_) return;
  std::vector<DLTensor> bound(abi_->input_count);
  graphopt_packs* packs = nullptr;
  graphopt_error error;
  check(abi_->bind_instance(beside_.get(), abi_, bound.data(), &packs, &error), error);
  for (const DLTensor& tensor : bound) weights_.push_back(tensor.data);
}

void Library::open_weights_beside() {
  graphopt_instance* instance = nullptr;
  graphopt_error error;
  check(abi_->open_instance(nullptr, &instance, &error), error);
  beside_.reset(instance, abi_->close_instance);
  find_weights();
}

void Library::evict_stored(size_t input, size_t bytes) const {
  // Some of the weights from beside the library are copies, which would be lost.
  if (!beside_) evict_pages(stored_data(input), bytes);
}

Library::~Library() {
  frozen_weights_.reset();
  if (--libraries_loaded == 0) trim_pool();
}

// A mapping holds no file descriptor, and takes no memory until it is read.
void Library::map_image(const std::string& path) {
  const int file = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  TORCH_CHECK(file >= 0, "it cannot be opened for reading");
  const auto bytes = static_cast<size_t>(lseek(file, 0, SEEK_END));
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  TORCH_CHECK(mapping != MAP_FAILED, "it cannot be mapped into memory");
  image_.reset(static_cast<char*>(mapping), [bytes](char* start) { munmap(start, bytes); });
  image_bytes_ = bytes;
}

bool Library::reads_in_place(size_t input) const {
  return stored_data(input) != nullptr && abi_->abi_version >= GRAPHOPT_ABI_TELLS_VIEWS &&
         !is_for_gpu() && !calls_torch() && tangents().empty() &&
         !(inputs()[input].flags & GRAPHOPT_MUTATED) &&
         std::ranges::count(outputs(), static_cast<int32_t>(input), &graphopt_port::of) == 0;
}

DLTensor Library::stored(size_t input) const {
  const graphopt_port& port = inputs()[input];
  return {.data = const_cast<void*>(stored_data(input)),
          .device = {kDLCPU, 0},
          .ndim = port.rank,
          .dtype = port.dtype,
          .shape = const_cast<int64_t*>(port.example_shape),
          .strides = const_cast<int64_t*>(port.example_strides)};
}

void Library::check_determinism() const {
  if (!is_for_gpu()) return;
  const uint32_t varying =
      abi_->abi_version >= GRAPHOPT_ABI_TELLS_DETERMINISM ? abi_->varying : ~0U;
  if (varying != 0)
    at::Context::alertNotDeterministic(
        "A graphopt library that was compiled without --deterministic");
  TORCH_CHECK(
      !(varying & GRAPHOPT_VARYING_CONVOLUTIONS) || !at::globalContext().deterministicCuDNN(),
      "torch.backends.cudnn.deterministic is set, but this library was compiled without "
      "--deterministic-convolutions");
}

Plan Library::prepare(const DLTensor* inputs) const {
  const graphopt_plan* plan = nullptr;
  graphopt_error error;
  check(abi_->prepare(inputs, &plan, &error), error);
  return {plan, abi_->release};
}

Plan Library::resume(const void* header) const {
  const graphopt_plan* plan = nullptr;
  graphopt_error error;
  check(abi_->resume(header, &plan, &error), error);
  return {plan, abi_->release};
}

void Library::freeze(const Plan& plan, const graphopt_call& call) const {
  graphopt_error error;
  check(abi_->freeze(plan.get(), &call, &error), error);
  // Later calls may read the result on any stream.
  if (is_for_gpu()) check(abi_->synchronize(plan.get(), &call, &error), error);
}

template <class Pass>
void Library::run(const Pass& pass, const Tensors& lent, const GraphoptTorchOffer& offer) const {
  graphopt_error error;
  const void* outer = lend_ != nullptr ? lend_(&lent) : nullptr;
  if (offer_ != nullptr) offer_(&offer);
  const graphopt_status status = pass(&error);
  if (offer_ != nullptr) offer_(nullptr);
  if (lend_ != nullptr) lend_(outer);
  check(status, error);
}

void Library::forward(const Plan& plan, const graphopt_call& call, graphopt_packs* packs,
                      const Tensors& lent, const GraphoptTorchOffer& offer) const {
  const auto pass = [&](graphopt_error* error) {
    return packs != nullptr ? abi_->forward_packed(plan.get(), &call, packs, error)
                            : abi_->forward(plan.get(), &call, error);
  };
  run(pass, lent, offer);
}

void Library::backward(const Plan& plan, const graphopt_call& call, const Tensors& lent,
                       const GraphoptTorchOffer& offer) const {
  run([&](graphopt_error* error) { return abi_->backward(plan.get(), &call, error); }, lent, offer);
}

void Library::note_queued(const Arena& arena) const {
  const std::scoped_lock lock(last_call_mutex_);
  last_record_ = arena.record;
  last_device_ = arena.memory.device();
}

void Library::synchronize() const {
  std::unique_lock lock(last_call_mutex_);
  const std::vector<uint64_t> record = last_record_;
  const c10::Device device = last_device_;
  lock.unlock();
  if (record.empty()) return;
  const Plan plan = resume(record.data());
  const graphopt_call call{.stream = gpu().stream(device)};
  graphopt_error error;
  check(abi_->synchronize(plan.get(), &call, &error), error);
}

}  // namespace graphopt::python
