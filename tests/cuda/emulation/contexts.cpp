// Two GPUs. The tests' tensors are on the first, and a thread starts with the second as its own, so
// whatever makes a context there is counted.
#include <cuda.h>

#include <array>
#include <map>
#include <vector>

#include "stream.h"

struct CUctx_st {
  int ordinal;
};

namespace {

std::array<CUctx_st, 2> contexts = {{{0}, {1}}};
thread_local std::vector<int> current = {1};

CUresult retain(CUcontext* context, CUdevice device) {
  if (device < 0 || device > 1) return CUDA_ERROR_INVALID_DEVICE;
  if (device == 1) ++emulation::number("stray contexts");
  *context = &contexts.at(device);
  return CUDA_SUCCESS;
}

CUresult start(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult device_of(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult push(CUcontext context) {
  current.push_back(context->ordinal);
  return CUDA_SUCCESS;
}

CUresult pop(CUcontext* context) {
  *context = &contexts.at(current.back());
  current.pop_back();
  return CUDA_SUCCESS;
}

}  // namespace

bool emulation::is_on_first_gpu() { return current.back() == 0; }

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = current.back();
  return cudaSuccess;
}

// As from CUDA 12 on, it makes the GPU's context at once.
cudaError_t cudaSetDevice(int ordinal) {
  CUcontext context = nullptr;
  if (retain(&context, ordinal) != CUDA_SUCCESS) return cudaErrorInvalidDevice;
  current.back() = ordinal;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             void* /*found*/) {
  static const std::map<std::string, void*> functions = {
      {"cuInit", reinterpret_cast<void*>(start)},
      {"cuDeviceGet", reinterpret_cast<void*>(device_of)},
      {"cuDevicePrimaryCtxRetain", reinterpret_cast<void*>(retain)},
      {"cuCtxPushCurrent", reinterpret_cast<void*>(push)},
      {"cuCtxPopCurrent", reinterpret_cast<void*>(pop)}};
  *function = functions.at(name);
  return cudaSuccess;
}
