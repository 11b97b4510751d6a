// Matrix products, which all become graphopt::matmul.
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

Types infer_matmul_in_f32(const Call& call) {
  const TensorType type = infer_matmul(call).at(0).value();
  if (!is_half(type.dtype)) fail("{} is not f16 or bf16", call.type("a"));
  return {contiguous_type(DType::F32, type.sizes)};
}

void lower_matmul(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& result = node.result()->type();
  if (result.dtype != call.type("a").dtype && !lowering.is_for_gpu())
    fail<UnsupportedError>(
        "it was lowered for a GPU\n  help: compile the graph as it was captured");
  Routines::Matmul matmul{.a = lowering.operand(call.value("a"), Layout::Matrix),
                          .b = lowering.operand(call.value("b"), Layout::Matrix)};
  if (call.has("addend")) matmul.addend = lowering.operand(call.value("addend"), Layout::Any);
  matmul.out = lowering.allocate(node.result(), row_major(result.rank()));
  lowering.call({.description = std::move(matmul),
                 .flops = 2 * result.numel() * call.type("a").sizes.back()});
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
  define(table, {"graphopt::matmul_in_f32(Tensor a, Tensor b)"},
         {.infer = infer_matmul_in_f32, .lower = lower_matmul});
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
