// The types of ops that are a library's job. libtorch runs them, but rules may change their sizes.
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

bool is_plain_sum(const Call& call) {
  return call.integer("mode") == 0 && call.integer("padding_idx") < 0;
}

// After the sums come each index's bag, which a plain sum does without, and two numbers for each
// bag.
Types infer_embedding_bag(const Call& call) {
  constexpr int64_t kMax = 2;
  const TensorType& weight = call.type("weight");
  require_rank(weight, 2, 2);
  const Sym bags = call.type("offsets").numel() - (call.flag("include_last_offset") ? 1 : 0);
  const Shape sizes = {bags, weight.sizes[1]};
  const bool is_plain =
      is_plain_sum(call) && (weight.dtype == DType::F32 || weight.dtype == DType::F16);
  const DType index = call.type("indices").dtype;
  return {contiguous_type(weight.dtype, sizes),
          contiguous_type(index, {is_plain ? 0 : call.type("indices").numel()}),
          contiguous_type(index, {bags}),
          contiguous_type(index, call.integer("mode") == kMax ? sizes : Shape{bags})};
}

// Tracing expects each index's bag in bf16 too. A padding index that none equals brings them back.
Op embedding_bag() {
  return {.infer = infer_embedding_bag,
          .covers =
              [](const Call& call) {
                return is_plain_sum(call) && call.type("weight").dtype == DType::BF16;
              },
          .decompose =
              [](Builder& builder, const Call& call) {
                std::vector<Arg> args(call.args().begin(), call.args().end());
                args.back() = INT64_MAX;
                return builder.add(call.op(), std::move(args))->results();
              }};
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
         typed(infer_topk));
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
  define(
      table,
      {"_embedding_bag(Tensor weight, Tensor indices, Tensor offsets, bool "
       "scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None, "
       "bool include_last_offset=False, int padding_idx=-1) -> (Tensor, Tensor, Tensor, Tensor)"},
      embedding_bag());
}

}  // namespace graphopt::ops
