#include "bridge/cuda.h"

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

namespace graphopt::bridge {
namespace {

// Python has done this already, but a C program has not.
void start_cuda() {
  [[maybe_unused]] static const void* const library = dlopen("libtorch_cuda.so", RTLD_NOW);
  TORCH_CHECK(at::hasCUDA(), "this op needs a build of libtorch with CUDA");
  at::globalContext().lazyInitDevice(c10::kCUDA);
}

}  // namespace

void* current_stream(c10::Device gpu) {
  start_cuda();
  return c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(gpu).native_handle();
}

bool is_capturing(c10::Device gpu) {
  void* stream = current_stream(gpu);
  static const auto ask = reinterpret_cast<int (*)(void*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuStreamIsCapturing"));
  int status = 0;
  return ask(stream, &status) == 0 && status != 0;
}

c10::Storage new_storage(size_t bytes, c10::Device device) {
  const auto from = [&](c10::Allocator* allocator) {
    return c10::Storage({}, static_cast<int64_t>(bytes), allocator, /*resizable=*/true);
  };
  if (device.is_cpu()) return from(c10::GetCPUAllocator());
  start_cuda();
  const c10::DeviceGuard guard(device);
  return from(at::detail::getCUDAHooks().getCUDADeviceAllocator());
}

}  // namespace graphopt::bridge
