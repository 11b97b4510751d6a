#include "gpu.h"

#include <ATen/Context.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/utils/device_lazy_init.h>

namespace graphopt::python {
namespace {

c10::Device current_cuda_device() {
  if (!at::hasCUDA()) throw NoGpu();
  // No CUDA tensor may exist yet. This also applies a torch.manual_seed that Python has deferred.
  torch::utils::device_lazy_init(c10::kCUDA);
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice();
}

void* cuda_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device).native_handle();
}

// As at::empty does, from the caching allocator, which also serves the capture of a CUDA graph.
// at::empty itself would show up in the caller's dispatch modes.
c10::Storage cuda_storage(size_t bytes, c10::Device device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::DeviceGuard guard(device);
  c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
  return {{}, static_cast<int64_t>(bytes), allocator, /*resizable=*/true};
}

}  // namespace

Gpu& gpu() {
  static Gpu instance{c10::kCUDA, current_cuda_device, cuda_stream, cuda_storage};
  return instance;
}

}  // namespace graphopt::python
