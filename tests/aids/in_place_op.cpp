// An in-place op registered in C++, which remembers where it last wrote.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace {

int64_t last_address = 0;

void add_at(at::Tensor& dst, const at::Tensor& index, const at::Tensor& src, int64_t dim) {
  last_address = reinterpret_cast<int64_t>(dst.data_ptr());
  dst.index_add_(dim, index, src);
}

}  // namespace

TORCH_LIBRARY(native, library) {
  library.def("foo_(Tensor(a!) dst, Tensor index, Tensor src, int dim) -> ()");
  library.impl("foo_", c10::kCPU, add_at);
  library.def("last_address() -> int", [] { return last_address; });
}
