// The types of ops that are a library's job. libtorch runs them, but rules may change their sizes.
// The usual calls of topk have a routine.
#include "ops/gathered.h"

namespace graphopt::ops {
namespace {

Op typed(std::function<Types(const Call&)> infer, Traits traits = {}) {
  return {.traits = traits, .infer = std::move(infer), .covers = [](const Call&) { return false; }};
}

Types infer_sort(const Call& call) {
  static_cast<void>(call.dim("dim", call.type("self").rank()));
  return {like_self(call), type_like(call.type("self"), DType::I64, {})};
}

Types infer_topk(const Call& call) {
  const TensorType& self = call.type("self");
  const int dim = call.dim("dim", self.rank());
  call.require(less_equal(0, call.sym("k")) &&
                   less_equal(call.sym("k"), self.rank() == 0 ? 1 : self.sizes[dim]),
               "k to be in range");
  const Shape sizes = replaced(self.sizes, dim, call.sym("k"));
  return {contiguous_type(self.dtype, sizes), contiguous_type(DType::I64, sizes)};
}

bool has_topk_routine(const Call& call) {
  const TensorType& self = call.type("self");
  return (self.dtype == DType::F32 || is_half(self.dtype)) && self.rank() > 0 &&
         call.dim("dim", self.rank()) == self.rank() - 1;
}

void lower_topk(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const DimOrder order = row_major(call.type("self").rank());
  lowering.call({Routines::TopK{.input = lowering.operand(call.value("self"), Layout::Contiguous),
                                .values = lowering.allocate(node.results()[0], order),
                                .indices = lowering.allocate(node.results()[1], order),
                                .takes_largest = call.flag("largest"),
                                .is_sorted = call.flag("sorted")}});
}

Types infer_fourier_transform(const Call& call) {
  const TensorType& self = call.type("self");
  const std::vector<int> dims = call.dims("dim", self.rank());
  if (dims.empty() || self.rank() == 0) fail<UnsupportedError>("a transform along no dim");
  Shape sizes = self.sizes;
  if (call.flag("onesided")) sizes[dims.back()] = floordiv(sizes[dims.back()], 2) + 1;
  if (call.has("last_dim_size")) sizes[dims.back()] = call.sym("last_dim_size");
  for (const auto& [real, complex] :
       {std::pair(DType::F32, DType::C64), {DType::F64, DType::C128}}) {
    if (self.dtype == real || self.dtype == complex)
      return {contiguous_type(call.has("last_dim_size") ? real : complex, sizes)};
  }
  fail<UnsupportedError>("a transform of {}", self.dtype);
}

}  // namespace

void define_library_calls(OpTable& table) {
  define(table,
         {"sort(Tensor self, int dim=-1, bool descending=False) -> (Tensor values, Tensor indices)",
          "sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False) -> (Tensor "
          "values, Tensor indices)"},
         typed(infer_sort));
  define(table,
         {"topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True) -> (Tensor "
          "values, Tensor indices)"},
         {.infer = infer_topk, .covers = has_topk_routine, .lower = lower_topk});
  define(table,
         {"_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided)",
          "_fft_c2r(Tensor self, int[] dim, int normalization, SymInt last_dim_size)",
          "_fft_c2c(Tensor self, SymInt[] dim, int normalization, bool forward)"},
         typed(infer_fourier_transform));
  define(table,
         {"randperm(SymInt n, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, "
          "bool? pin_memory=None)"},
         typed(
             [](const Call& call) {
               return Types{contiguous_type(dtype_or(call, DType::I64), {call.sym("n")})};
             },
             {.random = true}));
}

}  // namespace graphopt::ops
