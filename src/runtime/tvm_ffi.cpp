#include "runtime/tvm_ffi.h"

#include <dlfcn.h>

#include <cstdio>
#include <span>
#include <vector>

namespace graphopt::runtime {
namespace {

// The start of an error object: TVMFFIObject, and then TVMFFIErrorCell.
struct TvmError {
  struct Bytes {
    const char* data;
    size_t size;
  };

  uint64_t references;
  int32_t type, padding;
  void* deleter;
  Bytes kind, message;
};
constexpr int32_t kFirstObjectKind = 64;

// Of TVM-FFI's runtime, which the kernel's own library has loaded if it needs it; or null.
template <class Function>
Function* runtime_function(const char* name) {
  void* library = dlopen("libtvm_ffi.so", RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  return library != nullptr ? reinterpret_cast<Function*>(dlsym(library, name)) : nullptr;
}

void release(void* object) {
  static auto* const decrement = runtime_function<int(void*)>("TVMFFIObjectDecRef");
  if (decrement != nullptr) decrement(object);
}

void take_error(graphopt_kernel_call& call) {
  TvmError* error = nullptr;
  if (auto* take = runtime_function<void(TvmError**)>("TVMFFIErrorMoveFromRaised")) take(&error);
  if (error == nullptr) return;
  static_cast<void>(std::snprintf(call.message, sizeof call.message, "%.*s",
                                  static_cast<int>(error->message.size), error->message.data));
  release(error);
}

// Returns the stream that was this thread's before.
void* exchange_stream(DLDevice device, void* stream) {
  static auto* const set =
      runtime_function<int(int32_t, int32_t, void*, void**)>("TVMFFIEnvSetStream");
  void* before = nullptr;
  if (set != nullptr && device.device_type != kDLCPU)
    set(device.device_type, device.device_id, stream, &before);
  return before;
}

}  // namespace

int call_tvm_ffi(NativeSymbol* function, graphopt_kernel_call& call) {
  std::vector<graphopt_value> values(call.args, call.args + call.arg_count);
  for (const DLTensor& result : std::span(call.results, call.result_count))
    values.push_back({.kind = GRAPHOPT_TENSOR, .tensor = &result});
  DLDevice device = {kDLCPU, 0};
  for (const graphopt_value& value : values) {
    if (value.kind == GRAPHOPT_TENSOR) device = value.tensor->device;
  }
  using SafeCall = int(void*, const graphopt_value*, int32_t, graphopt_value*);
  graphopt_value returned{};
  void* outer_stream = exchange_stream(device, call.stream);
  const int status = reinterpret_cast<SafeCall*>(function)(
      nullptr, values.data(), static_cast<int32_t>(values.size()), &returned);
  exchange_stream(device, outer_stream);
  if (status != 0) take_error(call);
  if (status != 0 || returned.kind < kFirstObjectKind) return status;
  release(const_cast<DLTensor*>(returned.tensor));
  static_cast<void>(std::snprintf(call.message, sizeof call.message, "%s",
                                  "it returns an object, but must fill its last arguments"));
  return 1;
}

}  // namespace graphopt::runtime
