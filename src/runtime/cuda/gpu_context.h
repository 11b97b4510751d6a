// Enters a GPU through the driver. With cudaSetDevice, going back to a thread's earlier GPU, which
// by default is the first, would make a context there that costs half a gigabyte.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

#include "runtime/cuda/context.h"

namespace graphopt::runtime::cuda {

// While it lives, this thread works in the GPU's primary context, which PyTorch uses too.
class CurrentContext {
 public:
  explicit CurrentContext(int ordinal) {
    static const auto push = find<CUcontext>("cuCtxPushCurrent");
    require(push(per_gpu<Primary>(ordinal).get(ordinal)));
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() {
    CUcontext left = nullptr;
    pop_(&left);
  }

 private:
  template <class... Arguments>
  using Function = CUresult (*)(Arguments...);

  // The library does not link the driver, so that it still loads on a machine without one.
  template <class... Arguments>
  static Function<Arguments...> find(const char* name) {
    constexpr unsigned kCuda12 = 12000;
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault, nullptr),
          "finding the driver");
    return reinterpret_cast<Function<Arguments...>>(function);
  }

  static Function<CUcontext*> find_pop() {
    static const auto pop = find<CUcontext*>("cuCtxPopCurrent");
    return pop;
  }

  static void require(CUresult status) {
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("CUDA failed while choosing the GPU: error " +
                               std::to_string(status));
  }

  class Primary {
   public:
    CUcontext get(int ordinal) {
      const std::scoped_lock lock(mutex_);
      if (context_ != nullptr) return context_;
      CUdevice device = 0;
      require(find<unsigned>("cuInit")(0));
      require(find<CUdevice*, int>("cuDeviceGet")(&device, ordinal));
      require(find<CUcontext*, CUdevice>("cuDevicePrimaryCtxRetain")(&context_, device));
      return context_;
    }

   private:
    std::mutex mutex_;
    CUcontext context_ = nullptr;
  };

  Function<CUcontext*> pop_ = find_pop();
};

}  // namespace graphopt::runtime::cuda
