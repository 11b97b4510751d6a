// All that the extension asks of PyTorch's CUDA. It needs no CUDA header or library to build.
#pragma once

#include <c10/core/Storage.h>

#include <functional>
#include <stdexcept>

namespace graphopt::python {

class NoGpu : public std::runtime_error {
 public:
  NoGpu() : runtime_error("this library runs on a GPU, but PyTorch has none") {}
};

struct Gpu {
  c10::DeviceType type;
  // This thread's current device. Throws NoGpu if there is none.
  std::function<c10::Device()> current_device;
  // This thread's current stream on the device, as a cudaStream_t.
  std::function<void*(c10::Device)> stream;
  // Once freed, the memory is reused only by later work on the stream that is current now.
  std::function<c10::Storage(size_t bytes, c10::Device)> allocate;
};

// Tests without a GPU assign an emulation to this, whose tensors are on the CPU.
Gpu& gpu();

}  // namespace graphopt::python
