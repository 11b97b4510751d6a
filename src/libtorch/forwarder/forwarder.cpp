// libgraphopt_torch.so, which compiled libraries link. It passes each call on to the bridge for the
// PyTorch that is there now, so those libraries outlive an upgrade of PyTorch. A bundle has the
// bridge itself under this name.
#include <dlfcn.h>

#include <cstdio>
#include <filesystem>

#include "bridge/bridge.h"
#include "libtorch/parts.h"

namespace {

// Found as this library loads, before the working folder can change. A search path would not do:
// under a sanitizer, dlopen ignores its caller's.
const std::filesystem::path kCompiler = [] {
  static const char anchor = 0;
  Dl_info info{};
  dladdr(&anchor, &info);
  std::error_code ignored;
  return std::filesystem::canonical(info.dli_fname, ignored).replace_filename("libgraphopt.so");
}();

// The compiler's library finds or builds the bridge. It is loaded only now, since most callers of
// compiled libraries never need it.
class Bridge {
 public:
  Bridge() {
    void* compiler = dlopen(kCompiler.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (compiler == nullptr) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
      std::snprintf(failure_.message, sizeof failure_.message, "%s", dlerror());
      return;
    }
    find_ = reinterpret_cast<decltype(find_)>(dlsym(compiler, "graphopt_bridge_function"));
    if (find_("graphopt_torch_run", &failure_) == nullptr) find_ = nullptr;
  }

  // Null if there is no bridge.
  void* find(const char* name) const {
    graphopt_error unused;
    return find_ != nullptr ? find_(name, &unused) : nullptr;
  }

  int explain(graphopt_error* error) const {
    if (error != nullptr) *error = failure_;
    return GRAPHOPT_FAILED;
  }

 private:
  decltype(&graphopt_bridge_function) find_ = nullptr;
  graphopt_error failure_{};
};

const Bridge& bridge() {
  static const Bridge instance;
  return instance;
}

}  // namespace

// Declares `real`, the bridge's function of this name, or null.
#define GRAPHOPT_FIND_REAL(function) \
  static const auto real = reinterpret_cast<decltype(&(function))>(bridge().find(#function))

const char* graphopt_torch_schema(const char* op) {
  GRAPHOPT_FIND_REAL(graphopt_torch_schema);
  return real != nullptr ? real(op) : nullptr;
}

const char* graphopt_torch_tags(const char* op) {
  GRAPHOPT_FIND_REAL(graphopt_torch_tags);
  return real != nullptr ? real(op) : nullptr;
}

GraphoptTorchCall* graphopt_torch_prepare(const char* call, graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_prepare);
  if (real != nullptr) return real(call, error);
  bridge().explain(error);
  return nullptr;
}

void graphopt_torch_release(GraphoptTorchCall* call) {
  GRAPHOPT_FIND_REAL(graphopt_torch_release);
  if (real != nullptr) real(call);
}

int graphopt_torch_run(const GraphoptTorchCall* call, const DLTensor* tensors, int tensor_count,
                       const int64_t* integers, const double* reals, graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_run);
  return real != nullptr ? real(call, tensors, tensor_count, integers, reals, error)
                         : bridge().explain(error);
}

const void* graphopt_torch_lend(const void* tensors) {
  GRAPHOPT_FIND_REAL(graphopt_torch_lend);
  return real != nullptr ? real(tensors) : nullptr;
}

int graphopt_torch_open(int count, DLDevice device, GraphoptTorchStore** store, int* lasts,
                        graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_open);
  return real != nullptr ? real(count, device, store, lasts, error) : bridge().explain(error);
}

// Whoever has a store has a bridge.

void graphopt_torch_close(GraphoptTorchStore* store) {
  GRAPHOPT_FIND_REAL(graphopt_torch_close);
  real(store);
}

int graphopt_torch_hold(GraphoptTorchStore* store, int number, int64_t bytes, void** data,
                        graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_hold);
  return real(store, number, bytes, data, error);
}

void graphopt_torch_drop(GraphoptTorchStore* store, int number) {
  GRAPHOPT_FIND_REAL(graphopt_torch_drop);
  real(store, number);
}

int graphopt_torch_run_holding(GraphoptTorchStore* store, const int* held,
                               const GraphoptTorchCall* call, const DLTensor* tensors,
                               int tensor_count, const int64_t* integers, const double* reals,
                               graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_run_holding);
  return real(store, held, call, tensors, tensor_count, integers, reals, error);
}

void graphopt_torch_offer(const GraphoptTorchOffer* offer) {
  GRAPHOPT_FIND_REAL(graphopt_torch_offer);
  if (real != nullptr) real(offer);
}

int graphopt_torch_stream(DLDevice device, void** stream, graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_stream);
  return real != nullptr ? real(device, stream, error) : bridge().explain(error);
}

int graphopt_torch_infer(const GraphoptTorchCall* call, const DLTensor* tensors,
                         const int64_t* integers, const double* reals,
                         void (*receive)(void* context, const DLTensor* result), void* context,
                         graphopt_error* error) {
  GRAPHOPT_FIND_REAL(graphopt_torch_infer);
  return real != nullptr ? real(call, tensors, integers, reals, receive, context, error)
                         : bridge().explain(error);
}
