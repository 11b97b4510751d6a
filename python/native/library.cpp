#include "library.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <atomic>

#include "frozen.h"
#include "pool.h"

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
    : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL), dlclose),
      frozen_weights_(std::make_unique<FrozenWeights>()) {
  TORCH_CHECK(handle_, dlerror());
  const auto entry =
      reinterpret_cast<graphopt_entry_function>(dlsym(handle_.get(), GRAPHOPT_ENTRY_NAME));
  TORCH_CHECK(entry, "it is not a library that graphopt compiled");
  abi_ = entry();
  TORCH_CHECK(abi_ && abi_->abi_version >= GRAPHOPT_ABI_VERSION, "its ABI version is unknown");
  TORCH_CHECK(abi_->device_type == kDLCPU, "it is not for the CPU");
  graphopt_error error;  // The CPU is checked before the arguments are.
  TORCH_CHECK(abi_->prepare(nullptr, nullptr, &error) != GRAPHOPT_FAILED, error.message);
  lend_ = reinterpret_cast<decltype(lend_)>(dlsym(handle_.get(), "graphopt_torch_lend"));
  ++libraries_loaded;
}

Library::~Library() {
  frozen_weights_.reset();
  if (--libraries_loaded == 0) trim_pool();
}

Plan Library::prepare(const DLTensor* inputs) const {
  const graphopt_plan* plan = nullptr;
  graphopt_error error;
  check(abi_->prepare(inputs, &plan, &error), error);
  return {plan, abi_->release};
}

Plan Library::resume(const void* arena) const {
  const graphopt_plan* plan = nullptr;
  graphopt_error error;
  check(abi_->resume(arena, &plan, &error), error);
  return {plan, abi_->release};
}

void Library::freeze(const Plan& plan, const graphopt_call& call) const {
  graphopt_error error;
  check(abi_->freeze(plan.get(), &call, &error), error);
}

void Library::run(decltype(graphopt_library::forward) pass, const Plan& plan,
                  const graphopt_call& call, const std::vector<at::Tensor>& inputs) const {
  graphopt_error error;
  const void* outer = lend_ != nullptr ? lend_(&inputs) : nullptr;
  const graphopt_status status = pass(plan.get(), &call, &error);
  if (lend_ != nullptr) lend_(outer);
  check(status, error);
}

void Library::forward(const Plan& plan, const graphopt_call& call,
                      const std::vector<at::Tensor>& inputs) const {
  run(abi_->forward, plan, call, inputs);
}

void Library::backward(const Plan& plan, const graphopt_call& call,
                       const std::vector<at::Tensor>& inputs) const {
  run(abi_->backward, plan, call, inputs);
}

}  // namespace graphopt::python
