// The linker puts these in the place of the bridge's functions, since this libtorch has only a CPU.
#include "bridge/bridge.h"

#include <cstdlib>
#include <vector>

namespace {

constexpr DLDevice kCpu = {kDLCPU, 0};

std::vector<DLTensor> on_cpu(const DLTensor* tensors, int count) {
  std::vector<DLTensor> moved(tensors, tensors + count);
  for (DLTensor& tensor : moved) {
    if (tensor.device.device_type != kDLCUDA) std::abort();
    tensor.device = kCpu;
  }
  return moved;
}

}  // namespace

extern "C" {

int __wrap_graphopt_torch_stream(DLDevice /*device*/, void** stream, graphopt_error* /*error*/) {
  *stream = nullptr;
  return GRAPHOPT_OK;
}

int __wrap_graphopt_torch_open(int count, DLDevice /*device*/, GraphoptTorchStore** store,
                               int* lasts, graphopt_error* error) {
  return graphopt_torch_open(count, kCpu, store, lasts, error);
}

int __wrap_graphopt_torch_run_holding(GraphoptTorchStore* store, const int* held,
                                      const GraphoptTorchCall* call, const DLTensor* tensors,
                                      int count, const int64_t* integers, const double* reals,
                                      graphopt_error* error) {
  return graphopt_torch_run_holding(store, held, call, on_cpu(tensors, count).data(), count,
                                    integers, reals, error);
}
}
