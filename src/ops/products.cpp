// Matrix products, which all become graphopt::matmul.
#include "loops/quantized_weights.h"
#include "ops/registry.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

TensorType product_type(const Call& call, const TensorType& a, const TensorType& b, int rank) {
  require_rank(a, rank, rank);
  require_rank(b, rank, rank);
  require_same_dtype(a, b);
  require_same_sizes(call, joined(part(a.sizes, 0, rank - 2), {a.sizes.back()}),
                     part(b.sizes, 0, rank - 1));
  return contiguous_type(a.dtype, replaced(a.sizes, rank - 1, b.sizes.back()));
}

Var multiply(const Var& a, const Var& b, const Arg& addend = {}) {
  const int inner = a.type().rank() - 1;
  // Integers have no routine, and an outer product needs none.
  if (is_float(a.dtype()) && a.sizes()[inner] != 1) return a("graphopt.matmul", {b, addend});
  const Var terms = a("aten.unsqueeze", {-1}) * b("aten.unsqueeze", {-3});
  const Var sum = terms("aten.sum.dim_IntList", {inner}).to(a.dtype());
  return addend.is_none() ? sum : sum + addend;
}

Op product(const char* left, const char* right, int rank) {
  const bool adds = std::string_view(left) != "self";
  const auto infer = [=](const Call& call) -> Types {
    const TensorType type = product_type(call, call.type(left), call.type(right), rank);
    if (adds)
      require_same_sizes(call, type.sizes,
                         broadcast_sizes(call, type.sizes, call.type("self").sizes));
    return {type};
  };
  const auto decompose = [=](Builder& builder, const Call& call) -> Values {
    Var a(builder, call.value(left));
    Var b(builder, call.value(right));
    if (!adds) return {multiply(a, b)};
    // With a beta of 0 the addend is ignored, NaN and all.
    Var addend(builder, call.arg("beta").is_number(0) ? nullptr : call.value("self"));
    const bool scales_addend = addend.is_present() && !call.arg("beta").is_number(1);
    const bool scales_product = !call.arg("alpha").is_number(1);
    // A half type is rounded once, after whatever the routine does not do itself.
    if (scales_addend || scales_product || a.sizes().back() == 1) {
      a = a.to(compute_dtype(a.dtype()));
      b = b.to(a.dtype());
    }
    if (addend.is_present()) {
      addend = addend.to(a.dtype());
      if (scales_addend) addend = addend * call.arg("beta");
      addend = addend("aten.expand", {infer(call).at(0).value().sizes});
    }
    if (!scales_product) return {multiply(a, b, addend)};
    return {(multiply(a, b) * call.arg("alpha")).plus_optional(addend)};
  };
  // Eager truncates a real factor of an integer product. With an alpha of 0, it skips the product
  // and its NaNs only where it calls BLAS, which depends on the dtype and the sizes.
  const auto covers = [](const Call& call) {
    if (first_is_float(call)) return !call.arg("alpha").is_number(0);
    return !call.arg("alpha").is<Real>() && !call.arg("beta").is<Real>();
  };
  return {
      .traits = {.matrix_product = true}, .infer = infer, .covers = covers, .decompose = decompose};
}

// A product with a vector is a pass over memory, which a kernel fuses.
Op vector_product(const char* vector, int rank) {
  return {.infer = [=](const Call& call) -> Types {
            const TensorType& self = call.type("self");
            require_rank(self, rank, rank);
            require_same_dtype(self, call.type(vector));
            require_same_sizes(call, {self.sizes.back()}, call.type(vector).sizes);
            return {contiguous_type(self.dtype, part(self.sizes, 0, rank - 1))};
          },
          .decompose = [=](Builder& builder, const Call& call) -> Values {
            const Var terms =
                Var::widened(builder, call, "self") * Var::widened(builder, call, vector);
            return {terms("aten.sum.dim_IntList", {-1})};
          }};
}

Types infer_matmul(const Call& call) {
  require_rank(call.type("a"), 2, 3);
  const TensorType type = product_type(call, call.type("a"), call.type("b"), call.type("a").rank());
  if (call.has("addend")) {
    require_same_dtype(type, call.type("addend"));
    require_same_sizes(call, type.sizes, call.type("addend").sizes);
  }
  return {type};
}

Types infer_mixed_matmul(const Call& call) {
  TensorType a = call.type("a");
  TensorType b = call.type("b");
  if (a.dtype == DType::F32 && b.dtype == DType::BF16) a.dtype = b.dtype;
  if (b.dtype == DType::F32 && a.dtype == DType::BF16) b.dtype = a.dtype;
  require_rank(a, 2, 3);
  const TensorType type =
      contiguous_type(call.arg("dtype").as<DType>(), product_type(call, a, b, a.rank()).sizes);
  if (!is_half(a.dtype)) fail("neither {} nor {} is f16 or bf16", a, b);
  if (type.dtype != a.dtype && type.dtype != DType::F32)
    fail("the result must be {} or f32, not {}", a.dtype, type.dtype);
  if (call.has("addend")) {
    require_same_dtype(type, call.type("addend"));
    require_same_sizes(call, type.sizes, call.type("addend").sizes);
  }
  return {type};
}

Sym flops_of(const Node& node, const TensorType& left) {
  return 2 * node.result()->type().numel() * left.sizes.back();
}

// Reads the right factor at its own width, if it is computed from narrower weights.
bool lower_as_quantized(Lowering& lowering, const Node& node) {
  // With more rows, a product in half precision gains more than widening the weights once costs.
  constexpr int64_t kMostHalfRows = 64;
  const Call call = node.call();
  const TensorType& a = call.type("a");
  const Shape& sizes = call.type("b").sizes;
  if (lowering.is_for_gpu() || a.rank() != 2 || a.dtype == DType::F64 ||
      a.dtype != call.type("b").dtype || a.numel() == 0 ||
      (is_half(a.dtype) && a.sizes[0].example() > kMostHalfRows))
    return false;
  const auto weights = as_quantized(lowering.read(call.value("b"), axes(sizes)), sizes);
  if (!weights) return false;
  const auto by_group = [&](const Expr& element) -> std::optional<Strided> {
    if (!element) return std::nullopt;
    const Shape groups = {floordiv(sizes[0], weights->group), sizes[1]};
    const std::vector<Sym> at = axes(groups);
    return lowering.matrix_of(substitute_axes(element, {at[0] * weights->group, at[1]}), groups,
                              Layout::Contiguous);
  };
  Routines::QuantizedMatmul matmul{
      .codes = lowering.matrix_of(weights->codes, sizes, Layout::Matrix),
      .zeros = by_group(weights->zero),
      .scales = by_group(weights->scale),
      .offsets = by_group(weights->offset)};
  matmul.a = lowering.operand(call.value("a"), Layout::InnerUnit);
  if (call.has("addend")) matmul.addend = lowering.operand(call.value("addend"), Layout::InnerUnit);
  matmul.out = lowering.allocate(node.result(), row_major(2));
  lowering.call({.description = std::move(matmul), .flops = flops_of(node, a)});
  return true;
}

void lower_matmul(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& result = node.result()->type();
  if (call.type("a").dtype != call.type("b").dtype && lowering.is_for_gpu())
    fail<UnsupportedError>(
        "it was lowered for the CPU\n  help: compile the graph as it was captured");
  if (lower_as_quantized(lowering, node)) return;
  Routines::Matmul matmul{.a = lowering.operand(call.value("a"), Layout::Matrix),
                          .b = lowering.operand(call.value("b"), Layout::Matrix)};
  // An addend that has no memory yet gets the result's.
  const bool adds_in_place = call.has("addend") && !is_half(result.dtype) &&
                             lowering.is_only_computed_for(call.value("addend"), node);
  if (call.has("addend") && !adds_in_place)
    matmul.addend = lowering.operand(call.value("addend"), Layout::Any);
  matmul.out = lowering.allocate(node.result(), row_major(result.rank()));
  if (adds_in_place) {
    matmul.addend = matmul.out;
    lowering.store(*matmul.out,
                   [&](const Index& index) { return lowering.read(call.value("addend"), index); });
  }
  lowering.call({.description = std::move(matmul), .flops = flops_of(node, call.type("a"))});
}

Types infer_integer_product(const Call& call) {
  TensorType a = call.type("self");
  const TensorType& b = call.type("mat2");
  if ((a.dtype != DType::I8 && a.dtype != DType::U8) || b.dtype != DType::I8)
    fail("the factors must be i8 or u8, and i8, not {} and {}", a.dtype, b.dtype);
  a.dtype = b.dtype;
  return {contiguous_type(DType::I32, product_type(call, a, b, 2).sizes)};
}

void lower_integer_product(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& a = call.type("self");
  const Routines::Matmul matmul{.a = lowering.operand(call.value("self"), Layout::Matrix),
                                .b = lowering.operand(call.value("mat2"), Layout::Matrix),
                                .out = lowering.allocate(node.result(), row_major(2))};
  lowering.call({.description = matmul, .flops = flops_of(node, a)});
}

Types infer_grouped_product(const Call& call) {
  // Eager pads the result's rows to this many bytes.
  constexpr int64_t kRowAlignment = 16;
  const TensorType& a = call.type("self");
  const TensorType& b = call.type("mat2");
  require_rank(a, 2, 3);
  require_rank(b, 2, 3);
  if (!call.has("offs") || call.has("bias") || a.rank() + b.rank() == 6 ||
      (call.has("out_dtype") && call.arg("out_dtype").as<DType>() != a.dtype) ||
      mod(b.sizes.back() * byte_size(a.dtype), kRowAlignment) != 0)
    fail<UnsupportedError>("this form of a grouped product");
  require_same_dtype(a, b);
  const TensorType& ends = call.type("offs");
  require_rank(ends, 1, 1);
  if (ends.dtype != DType::I32) fail("{} is not i32", ends);
  require_same_sizes(call, {a.sizes.back()}, {b.sizes.rbegin()[1]});
  const Shape matrix = {a.sizes.rbegin()[1], b.sizes.back()};
  if (a.rank() == b.rank()) return {contiguous_type(a.dtype, joined(ends.sizes, matrix))};
  require_same_sizes(call, ends.sizes, {(a.rank() == 3 ? a : b).sizes[0]});
  return {contiguous_type(a.dtype, matrix)};
}

void lower_grouped_product(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& a = call.type("self");
  lowering.call(
      {.description =
           Routines::GroupedMatmul{
               .a = lowering.operand(call.value("self"), Layout::Matrix),
               .b = lowering.operand(call.value("mat2"), Layout::Matrix),
               .ends = lowering.operand(call.value("offs"), Layout::Contiguous),
               .out = lowering.allocate(node.result(), row_major(node.result()->type().rank()))},
       .flops = 2 * a.sizes.rbegin()[1] * a.sizes.back() * call.type("mat2").sizes.back()});
}

// The weights are [out, in], with a scale for each row.
Op weight_only_product() {
  return {.infer = [](const Call& call) -> Types {
            TensorType weights = call.type("mat2");
            require_rank(weights, 2, 2);
            require_same_dtype(call.type("self"), call.type("scales"));
            require_same_sizes(call, {weights.sizes[0]}, call.type("scales").sizes);
            if (weights.dtype != DType::I8) fail("{} is not i8", weights);
            weights =
                contiguous_type(call.type("self").dtype, {weights.sizes[1], weights.sizes[0]});
            return {product_type(call, call.type("self"), weights, 2)};
          },
          .covers = first_is_float,
          .decompose = [](Builder& builder, const Call& call) -> Values {
            const Var rows = Var::widened(builder, call, "self");
            const Var weights = Var(builder, call.value("mat2"))("aten.t").to(rows.dtype());
            return {multiply(rows, weights) * Var::widened(builder, call, "scales")};
          }};
}

Value* expand_matmul(Builder& builder, const Call& call) {
  const Var a(builder, call.value("a"));
  const Var product = a(a.type().rank() == 2 ? "aten.mm" : "aten.bmm", {call.arg("b")});
  return call.has("addend") ? product + call.arg("addend") : product;
}

std::vector<Requirement> requirements() {
  return {
      {"addmm baddbmm", one_dtype({"self", "mat1", "batch1"})},
      {"bmm dot mm mv vdot", no_bool({"self"})},
      {"addmm baddbmm", fit_the_arithmetic({"alpha", "beta"})},
  };
}

}  // namespace

void define_products(OpTable& table) {
  define(table, {"graphopt::matmul(Tensor a, Tensor b, Tensor? addend=None)"},
         {.infer = infer_matmul,
          .covers = first_is_float,
          .lower = lower_matmul,
          .expand = expand_matmul});
  define(table, {"graphopt::mixed_matmul(Tensor a, Tensor b, Tensor? addend, ScalarType dtype)"},
         {.infer = infer_mixed_matmul, .lower = lower_matmul});
  define(table, {"_int_mm(Tensor self, Tensor mat2)"},
         {.infer = infer_integer_product, .lower = lower_integer_product});
  define(
      table,
      {"_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? "
       "out_dtype=None)"},
      {.infer = infer_grouped_product, .covers = first_is_float, .lower = lower_grouped_product});
  define(table, {"_weight_int8pack_mm(Tensor self, Tensor mat2, Tensor scales)"},
         weight_only_product());
  define(table, {"mm(Tensor self, Tensor mat2)"}, product("self", "mat2", 2));
  define(table, {"bmm(Tensor self, Tensor mat2)"}, product("self", "mat2", 3));
  define(table, {"addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1)"},
         product("mat1", "mat2", 2));
  define(table,
         {"baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, Scalar alpha=1)"},
         product("batch1", "batch2", 3));
  define(table, {"mv(Tensor self, Tensor vec)"}, vector_product("vec", 2));
  define(table, {"vdot(Tensor self, Tensor other)"}, vector_product("other", 1));
  define(table, {"dot(Tensor self, Tensor tensor)"}, vector_product("tensor", 1));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
