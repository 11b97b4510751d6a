// Ops that PyTorch decomposes while it traces, so that a graph holds them only if it was asked to.
#include <limits>

#include "ops/registry.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

Shape batch_of(const Shape& sizes) { return part(sizes, 0, std::max<size_t>(sizes.size(), 2) - 2); }

Shape matmul_sizes(const Call& call, const Shape& a, const Shape& b) {
  if (a.empty() || b.empty()) fail("a factor must have a dim");
  require_same_sizes(call, {a.back()}, {b[batch_of(b).size()]});
  Shape sizes = broadcast_sizes(call, batch_of(a), batch_of(b));
  if (a.size() > 1) sizes.push_back(a[a.size() - 2]);
  if (b.size() > 1) sizes.push_back(b.back());
  return sizes;
}

Types infer_matmul(const Call& call) {
  const TensorType& a = call.type("self");
  const TensorType& b = call.type("other");
  require_same_dtype(a, b);
  return {contiguous_type(a.dtype, matmul_sizes(call, a.sizes, b.sizes))};
}

Var as_rows(const Var& x) {
  return x.reshape({product(part(x.sizes(), 0, x.sizes().size() - 1)), x.sizes().back()});
}

Values decompose_matmul(Builder& builder, const Call& call) {
  Var a(builder, call.value("self"));
  Var b(builder, call.value("other"));
  const Shape sizes = matmul_sizes(call, a.sizes(), b.sizes());
  if (a.type().rank() == 1) a = a("aten.unsqueeze", {0});
  if (b.type().rank() == 1) b = b("aten.unsqueeze", {1});
  if (b.type().rank() == 2) return {as_rows(a)("aten.mm", {b}).reshape(sizes)};
  const Shape batch = broadcast_sizes(call, batch_of(a.sizes()), batch_of(b.sizes()));
  const auto stacked = [&](const Var& x) {
    const Shape matrix = part(x.sizes(), x.sizes().size() - 2, x.sizes().size());
    return x("aten.expand", {joined(batch, matrix)}).reshape(joined({product(batch)}, matrix));
  };
  const Var left = stacked(a);
  return {left("aten.bmm", {stacked(b)}).reshape(sizes)};
}

Types infer_linear(const Call& call) {
  const TensorType& input = call.type("input");
  const TensorType& weight = call.type("weight");
  require_rank(weight, 1, 2);
  require_same_dtype(input, weight);
  const Shape sizes = matmul_sizes(call, input.sizes, {weight.sizes.rbegin(), weight.sizes.rend()});
  if (call.has("bias"))
    require_same_sizes(call, sizes, broadcast_sizes(call, sizes, call.type("bias").sizes));
  return {contiguous_type(input.dtype, sizes)};
}

Values decompose_linear(Builder& builder, const Call& call) {
  const Var input(builder, call.value("input"));
  const Var weight = Var(builder, call.value("weight"))("aten.t");
  const Var bias(builder, call.has("bias") ? call.value("bias") : nullptr);
  if (!bias.is_present() || bias.type().rank() != 1 || weight.type().rank() != 2)
    return {input("aten.matmul", {weight}).plus_optional(bias)};
  return {bias("aten.addmm", {as_rows(input), weight})
              .reshape(matmul_sizes(call, input.sizes(), weight.sizes()))};
}

std::vector<int> normalized_dims(const Call& call) {
  return dim_range(first_normalized_dim(call), call.type("input").rank());
}

Types infer_norm(const Call& call) {
  normalized_dims(call);
  return {contiguous_type(call.type("input").dtype, call.type("input").sizes)};
}

Values decompose_layer_norm(Builder& builder, const Call& call) {
  return {builder.call("aten.native_layer_norm", {call.args().begin(), call.args().end() - 1})};
}

// The result, and the factor by which each row was scaled.
Values decompose_rms_norm(Builder& builder, const Call& call) {
  const Var x = Var::widened(builder, call, "input");
  const Real precision = x.dtype() == DType::F64 ? std::numeric_limits<double>::epsilon()
                                                 : std::numeric_limits<float>::epsilon();
  const Var power =
      square(x).mean(normalized_dims(call)) + (call.has("eps") ? call.real("eps") : precision);
  const Var factor = power("aten.rsqrt");
  return {(x * factor).times_optional(Var::widened(builder, call, "weight")), factor};
}

Types infer_fused_rms_norm(const Call& call) {
  const TensorType& input = call.type("input");
  Shape rows = part(input.sizes, 0, first_normalized_dim(call));
  rows.resize(input.rank(), 1);
  return {contiguous_type(input.dtype, input.sizes),
          contiguous_type(compute_dtype(input.dtype), rows)};
}

Types infer_rms_norm_backward(const Call& call) {
  require_same_sizes(call, call.type("grad_out").sizes, call.type("input").sizes);
  const Arg::List& wanted = call.arg("output_mask").as<Arg::List>();
  Types types(2);
  if (wanted.at(0).as<bool>()) types[0] = infer_norm(call)[0];
  if (wanted.at(1).as<bool>() && call.has("weight"))
    types[1] = contiguous_type(call.type("weight").dtype, call.type("weight").sizes);
  return types;
}

Values decompose_rms_norm_backward(Builder& builder, const Call& call) {
  const auto operand = [&](const char* name) { return Var::widened(builder, call, name); };
  const Var gradient = operand("grad_out");
  const Var factor = operand("rstd");
  const Var unit = operand("input") * factor;
  const Var of_unit = gradient.times_optional(operand("weight"));
  return {(of_unit - unit * (of_unit * unit).mean(normalized_dims(call))) * factor,
          (gradient * unit)
              .sum(dim_range(0, first_normalized_dim(call)))
              .reshape(call.syms("normalized_shape"))};
}

// Whether PyTorch's fused kernel for the CPU takes the call.
bool is_fused(const Call& call) {
  const Shape& query = call.type("query").sizes;
  const Shape& key = call.type("key").sizes;
  if (query.size() != 4 || key.size() != 4 || key != call.type("value").sizes) return false;
  const bool mask_fits = !call.has("attn_mask") || call.type("attn_mask").rank() == 2 ||
                         call.type("attn_mask").rank() == 4;
  return mask_fits && query[0] == key[0] && (query[1] == key[1] || call.flag("enable_gqa")) &&
         product(query) != 0 && product(key) != 0;
}

// The sizes of the keys or the values, once each group of query heads has its own copy.
Shape ungrouped_sizes(const Call& call, const char* name) {
  const Shape& sizes = call.type(name).sizes;
  if (!call.flag("enable_gqa")) return sizes;
  const Sym heads = call.type("query").sizes.rbegin()[2];
  call.require(equal(mod(heads, sizes.rbegin()[2]), 0), "the key's heads to divide the query's");
  return replaced(sizes, static_cast<int>(sizes.size()) - 3, heads);
}

Types infer_attention(const Call& call) {
  const TensorType& query = call.type("query");
  const int lowest = call.flag("enable_gqa") ? 3 : 2;
  for (const char* name : {"query", "key", "value"}) {
    require_rank(call.type(name), lowest, std::max(call.type(name).rank(), lowest));
    require_same_dtype(query, call.type(name));
  }
  Shape key = ungrouped_sizes(call, "key");
  std::swap(key.rbegin()[0], key.rbegin()[1]);
  const Shape sizes =
      matmul_sizes(call, matmul_sizes(call, query.sizes, key), ungrouped_sizes(call, "value"));
  return {is_fused(call) ? type_like(query, query.dtype, {}) : contiguous_type(query.dtype, sizes)};
}

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Var additive_mask(Builder& builder, const Call& call) {
  const Var mask(builder, call.has("attn_mask") ? call.value("attn_mask") : nullptr);
  if (!mask.is_present() || mask.dtype() != DType::Bool) return mask;
  return Var(builder, call.value("query")).scalar(0).where(mask, kHidden);
}

Var ungrouped(Builder& builder, const Call& call, const char* name) {
  const Var x = Var::widened(builder, call, name);
  const Shape sizes = ungrouped_sizes(call, name);
  if (sizes == x.sizes()) return x;
  const Var groups = x("aten.unsqueeze", {-3});
  const Sym repeats = floordiv(sizes.rbegin()[2], x.sizes().rbegin()[2]);
  return groups("aten.expand", {replaced(groups.sizes(), groups.type().rank() - 3, repeats)})
      .reshape(sizes);
}

Values decompose_attention(Builder& builder, const Call& call) {
  const Var mask = additive_mask(builder, call);
  if (is_fused(call)) {
    return {builder.call(
        "aten._scaled_dot_product_flash_attention_for_cpu",
        {call.arg("query"), call.arg("key"), call.arg("value"), 0.0, call.arg("is_causal")},
        {{"attn_mask", mask}, {"scale", call.arg("scale")}})};
  }
  const Var query = Var::widened(builder, call, "query");
  const Real scale = call.has("scale") ? call.real("scale")
                                       : 1.0 / Real(Real::Kind::Sqrt, {Real(query.sizes().back())});
  const Var keys = ungrouped(builder, call, "key")("aten.transpose.int", {-2, -1});
  Var scores = (query("aten.matmul", {keys}) * scale).plus_optional(mask);
  if (call.flag("is_causal")) {
    const int last = scores.type().rank() - 1;
    const Var columns = scores.positions(last);
    scores = scores.where(columns("aten.le.Tensor", {scores.positions(last - 1)}), kHidden);
  }
  const Var weights = scores("aten._safe_softmax", {-1});
  return {weights("aten.matmul", {ungrouped(builder, call, "value")})};
}

std::vector<Requirement> requirements() {
  return {
      {"linear", one_dtype({"input", "bias"})},
  };
}

}  // namespace

void define_composites(OpTable& table) {
  define(table, {"matmul(Tensor self, Tensor other)"},
         {.infer = infer_matmul, .decompose = decompose_matmul});
  define(table, {"linear(Tensor input, Tensor weight, Tensor? bias=None)"},
         {.infer = infer_linear, .decompose = decompose_linear});
  define(table,
         {"layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
          "Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True)"},
         {.infer = infer_norm, .decompose = decompose_layer_norm});
  define(
      table,
      {"rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)"},
      {.infer = infer_norm, .covers = first_is_float, .decompose = decompose_rms_norm});
  // These two are what rms_norm is traced as on a GPU.
  define(
      table,
      {"_fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, float? eps) -> "
       "(Tensor, Tensor)"},
      {.infer = infer_fused_rms_norm, .covers = first_is_float, .decompose = decompose_rms_norm});
  define(table,
         {"_fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, Tensor "
          "rstd, Tensor? weight, bool[2] output_mask) -> (Tensor, Tensor)"},
         {.infer = infer_rms_norm_backward,
          .covers = first_is_float,
          .decompose = decompose_rms_norm_backward});
  define(table,
         {"scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
          "Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, *, float? scale=None, "
          "bool enable_gqa=False)"},
         {.traits = {.random = true},
          .infer = infer_attention,
          .covers = [](const Call& call) { return call.arg("dropout_p").is_number(0); },
          .decompose = decompose_attention});
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
