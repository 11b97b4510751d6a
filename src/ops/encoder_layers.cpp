// The one op that nn.TransformerEncoderLayer becomes in inference.
#include <limits>

#include "ops/formula.h"

namespace graphopt::ops {
namespace {

constexpr int64_t kKeyPadding = 1;  // the `mask_type` of a [batch, keys] mask

Var project(const Operands& x, const Var& rows, const std::string& weight,
            const std::string& bias) {
  return rows("aten.linear", {x[weight], x[bias]});
}

Var attend(const Operands& x, const Var& rows) {
  const Shape& sizes = rows.sizes();
  const int64_t heads = x.integer("num_heads");
  const Var all = project(x, rows, "qkv_weight", "qkv_bias")
                      .reshape({sizes[0], sizes[1], 3, heads, floordiv(sizes[2], heads)});
  const auto part = [&](int index) {
    return all("aten.select.int", {2, index})("aten.transpose.int", {1, 2});
  };
  // Any entry that is not zero hides its key.
  Var hidden = x["mask"];
  if (hidden.is_present()) {
    hidden = differs(hidden, 0);
    if (x.has("mask_type") && x.integer("mask_type") == kKeyPadding)
      hidden = hidden.reshape({sizes[0], 1, 1, sizes[1]});
  }
  Var mixed =
      part(0)("aten.scaled_dot_product_attention",
              {part(1), part(2), hidden.is_present() ? hidden("aten.logical_not") : hidden});
  if (hidden.is_present()) {
    mixed = mixed("aten.masked_fill.Scalar",
                  {hidden("aten.all.dim", {-1, true}), std::numeric_limits<double>::quiet_NaN()});
  }
  return project(x, mixed("aten.transpose.int", {1, 2}).reshape(sizes), "proj_weight", "proj_bias");
}

Var feed_forward(const Operands& x, const Var& rows) {
  const Var inner = project(x, rows, "ffn_weight_1", "ffn_bias_1");
  return project(x, inner(x.flag("use_gelu") ? "aten.gelu" : "aten.relu"), "ffn_weight_2",
                 "ffn_bias_2");
}

Var encoder_layer(const Operands& x) {
  Var rows = x["src"];
  require_rank(rows.type(), 3, 3);
  if (x.integer("num_heads") < 1) fail("there must be a head");
  for (const auto& [number, block] : {std::pair(1, &attend), {2, &feed_forward}}) {
    const Var weight = x[fmt::format("norm_weight_{}", number)];
    const Var bias = x[fmt::format("norm_bias_{}", number)];
    const auto normalized = [&](const Var& input) {
      return input("aten.layer_norm", {Shape{input.sizes()[2]}, weight, bias, x.arg("eps")});
    };
    rows = x.flag("norm_first") ? rows + block(x, normalized(rows))
                                : normalized(rows + block(x, rows));
  }
  return rows;
}

}  // namespace

void define_encoder_layers(OpTable& table) {
  define(table,
         {"_transformer_encoder_layer_fwd(Tensor src, int embed_dim, int num_heads, Tensor "
          "qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias, bool use_gelu, bool "
          "norm_first, float eps, Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, "
          "Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, Tensor ffn_weight_2, Tensor "
          "ffn_bias_2, Tensor? mask=None, int? mask_type=None)"},
         formula(encoder_layer));
}

}  // namespace graphopt::ops
