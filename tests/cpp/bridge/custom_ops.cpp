// Ops for bridge_test.cpp, registered as a user's library would.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

at::Tensor scale(const at::Tensor& x, double factor, c10::string_view sign) {
  return x.mul(sign == "-" ? -factor : factor);
}

// Returns what the call before it was given.
at::Tensor previous(const at::Tensor& x) {
  static at::Tensor kept = x.clone();
  return std::exchange(kept, x);
}

at::Tensor throw_integer(const at::Tensor& /*x*/) { throw 42; }

}  // namespace

TORCH_LIBRARY(bridge_test, library) {
  library.def("scale(Tensor x, float factor, str sign) -> Tensor", scale);
  library.def("previous(Tensor x) -> Tensor", previous);
  library.def("throw_integer(Tensor x) -> Tensor", throw_integer);
}
