// Ops that spell a few others in a shorter way.
#include "ops/formula.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

void define_view_copies(OpTable& table) {
  for (const char* name :
       {"alias", "as_strided", "detach", "diagonal", "expand", "permute", "select.int",
        "slice.Tensor", "split.Tensor", "split_with_sizes", "squeeze", "squeeze.dim",
        "squeeze.dims", "t", "transpose.int", "unbind.int", "unfold", "unsqueeze"}) {
    const Op* view = table.find(fmt::format("aten.{}", name));
    std::string schema = view->schema.text;
    schema.insert(schema.find_first_of(".("), "_copy");
    for (const std::string_view alias : {"(a -> *)", "(a)"}) {
      while (schema.find(alias) != std::string::npos)
        schema.erase(schema.find(alias), alias.size());
    }
    define(table, {schema}, formulas([=](X x) {
             return x.builder().add(*view, {x.args().begin(), x.args().end()})->results();
           }));
  }
  define(table, {"narrow_copy(Tensor self, int dim, SymInt start, SymInt length)"},
         formula([](X x) {
           require_rank(x.type("self"), 1, std::max(x.type("self").rank(), 1));
           const Sym& size = x["self"].sizes()[x.dim("dim", x.type("self").rank())];
           const Sym start = x.sym("start").example() < 0 ? x.sym("start") + size : x.sym("start");
           x.require(less_equal(0, start) && less_equal(start + x.sym("length"), size),
                     "a range inside the dim");
           return x["self"]("aten.slice.Tensor", {x.arg("dim"), start, start + x.sym("length")});
         }));
}

// Splits the last three dims into `parts`, reorders those, and joins them into `sizes`.
Var rearranged(const Var& x, const Shape& parts, std::vector<int> order, const Shape& sizes) {
  const int leading = x.type().rank() - 3;
  for (int& dim : order) dim += leading;
  const Shape batch = part(x.sizes(), 0, leading);
  return x.reshape(joined(batch, parts))("aten.permute", {joined(dim_range(0, leading), order)})
      .reshape(joined(batch, sizes));
}

Op pixel_shuffle(bool upscales) {
  return formula([=](X x) {
    require_rank(x.type("self"), 3, std::max(x.type("self").rank(), 3));
    const Sym& r = x.args()[1].as<Sym>();
    x.require(less(0, r), "a positive factor");
    const Sym h = x["self"].sizes().rbegin()[1];
    const Sym w = x["self"].sizes().back();
    const Sym channels = x["self"].sizes().rbegin()[2];
    if (upscales) {
      const Sym c = floordiv(channels, r * r);
      return rearranged(x["self"], {c, r, r, h, w}, {0, 3, 1, 4, 2}, {c, h * r, w * r});
    }
    return rearranged(x["self"], {channels, floordiv(h, r), r, floordiv(w, r), r}, {0, 2, 4, 1, 3},
                      {channels * r * r, floordiv(h, r), floordiv(w, r)});
  });
}

Var channel_shuffle(X x) {
  require_rank(x.type("self"), 3, std::max(x.type("self").rank(), 3));
  x.require(less(0, x.sym("groups")), "a group");
  const Shape& sizes = x["self"].sizes();
  const Shape grouped = joined({sizes[0], x.sym("groups"), floordiv(sizes[1], x.sym("groups"))},
                               part(sizes, 2, sizes.size()));
  return x["self"].reshape(grouped)("aten.transpose.int", {1, 2}).reshape(sizes);
}

// Eager rounds the factors, and the scaled addend, to the dtype. As in addmm, a beta of 0 hides
// NaN, and whether an alpha of 0 does is left to libtorch.
Var matrix_vector_update(X x) {
  if (!first_is_float(x) || x.arg("alpha").is_number(0)) fail("it has no formula for this call");
  const Var product = x.wide("mat")("aten.mv", {x.wide("vec")});
  require_same_sizes(x, product.sizes(), broadcast_sizes(x, product.sizes(), x["self"].sizes()));
  const auto factor = [&](const char* name) {
    return x["self"].scalar(x.arg(name)).to(product.dtype());
  };
  Var sum = product * factor("alpha");
  if (!x.arg("beta").is_number(0)) sum = sum + x["self"] * factor("beta");
  return sum.to(x["self"].dtype());
}

// In a half type, each step is rounded.
Var outer_product_update(X x) {
  if (!first_is_float(x)) fail("it has no formula for integers");
  require_rank(x.type("vec1"), 1, 1);
  require_rank(x.type("vec2"), 1, 1);
  const DType dtype = promote(x["self"].dtype(), promote(x["vec1"].dtype(), x["vec2"].dtype()));
  const auto scaled = [&](const char* name, const char* factor) {
    const Var operand = x[name].to(dtype);
    return x.arg(factor).is_number(1) ? operand : operand * operand.scalar(x.arg(factor));
  };
  const Var product = scaled("vec1", "alpha")("aten.unsqueeze", {1}) * x["vec2"].to(dtype);
  require_same_sizes(x, product.sizes(), broadcast_sizes(x, product.sizes(), x["self"].sizes()));
  return x.arg("beta").is_number(0) ? product : scaled("self", "beta") + product;
}

// Each half is measured from its own end, so that both ends are exact.
Var linspace(X x) {
  const DType dtype = dtype_or(x, x.graph().default_dtype);
  const int64_t steps = x.integer("steps");
  if (!is_float(dtype) || steps < 2) fail("it has no formula for this call");
  const Var index = x.arange(steps).to(DType::F64);
  const Real step = (x.real("end") - x.real("start")) / static_cast<double>(steps - 1);
  const Var from_end = (index - static_cast<double>(steps - 1)) * step + x.real("end");
  return (index * step + x.real("start"))
      .where(index("aten.lt.Scalar", {steps / 2}), from_end)
      .to(dtype);
}

std::vector<int> dims_but(X x, std::string_view name) {
  std::vector<int> dims = dim_range(0, x.type(name).rank());
  std::erase(dims, x.dim("dim", x.type(name).rank()));
  return dims;
}

std::vector<Value*> weight_norm(X x) {
  const Var norm = square(x.wide("v")).sum(dims_but(x, "v"))("aten.sqrt");
  return {(x.wide("v") * (x.wide("g").reshape(norm.sizes()) / norm)).to(x["v"].dtype()),
          norm.reshape(x["g"].sizes())};
}

std::vector<Value*> weight_norm_backward(X x) {
  const Var v = x.wide("saved_v");
  const Var dot = (x.wide("grad_w") * v).sum(dims_but(x, "saved_v"));
  const Var norm = x.wide("saved_norms").reshape(dot.sizes());
  const Var scale = x.wide("saved_g").reshape(dot.sizes()) / norm;
  return {((x.wide("grad_w") - v * (dot / square(norm))) * scale).to(x["saved_v"].dtype()),
          (dot / norm).reshape(x["saved_g"].sizes()).to(x["saved_g"].dtype())};
}

// An op over two dims, for one.
Op on_a_line(const char* op) {
  return formula([=](X x) {
    std::vector<Arg> args(x.args().begin(), x.args().end());
    args[0] = x["self"]("aten.unsqueeze", {-2});
    for (size_t i = 1; i < args.size(); ++i) {
      if (args[i].is<Arg::List>() && !args[i].as<Arg::List>().empty())
        args[i] = joined<Arg>({x.op().schema.parameters[i].name == "padding" ? 0 : 1},
                              args[i].as<Arg::List>());
    }
    return x.call(op, std::move(args))("aten.squeeze.dim", {-2});
  });
}

Op upsample_by_list(const char* op) {
  return formula([=](X x) {
    require_rank(x.type("input"), 4, 4);
    std::vector<Arg> factors(2);
    Shape sizes = x.has("output_size") ? x.syms("output_size") : Shape();
    if (x.has("scale_factors")) factors = x.arg("scale_factors").as<Arg::List>();
    for (size_t d = 0; !x.has("output_size") && d < std::min<size_t>(factors.size(), 2); ++d)
      sizes.push_back(
          to_integer(Atom::Kind::Trunc, Real(x["input"].sizes()[2 + d]) * factors[d].to_real()));
    std::vector<Arg> args = {x["input"], sizes};
    if (x.has("align_corners")) args.push_back(x.arg("align_corners"));
    return x.call(op, joined(args, factors));
  });
}

std::vector<Requirement> requirements() {
  return {
      {"addmv", one_dtype({"self", "mat", "vec"})},
      {"trace", no_bool({"self"})},
      {"var", all_floats({"self"})},
      {"addr addmv", fit_the_result({"alpha", "beta"})},
      {"narrow_copy", number_satisfies("length", is_not_negative)},
      {"trace", rank_within("self", 2, 2)},
  };
}

}  // namespace

void define_shorthands(OpTable& table) {
  define_view_copies(table);
  define(table, {"pixel_shuffle(Tensor self, int upscale_factor)"}, pixel_shuffle(true));
  define(table, {"pixel_unshuffle(Tensor self, int downscale_factor)"}, pixel_shuffle(false));
  define(table, {"channel_shuffle(Tensor self, SymInt groups)"}, formula(channel_shuffle));
  define(table, {"addmv(Tensor self, Tensor mat, Tensor vec, *, Scalar beta=1, Scalar alpha=1)"},
         formula(matrix_vector_update));
  define(table, {"addr(Tensor self, Tensor vec1, Tensor vec2, *, Scalar beta=1, Scalar alpha=1)"},
         formula(outer_product_update));
  define(table, {"trace(Tensor self)"},
         formula([](X x) { return x["self"]("aten.diagonal")("aten.sum"); }));
  define(table,
         {"linspace(Scalar start, Scalar end, int steps, *, ScalarType? dtype=None, Layout? "
          "layout=None, Device? device=None, bool? pin_memory=None)"},
         formula(linspace));
  define(table, {"var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)"},
         formula([](X x) {
           return x["self"](
               "aten.var.correction", {x.arg("dim")},
               {{"correction", x.flag("unbiased") ? 1 : 0}, {"keepdim", x.arg("keepdim")}});
         }));
  define(table,
         {"nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)"},
         formula([](X x) {
           return x["self"].where(equals(x["self"], x["self"]), 0)("aten.sum.dim_IntList",
                                                                   {x.arg("dim"), x.arg("keepdim")},
                                                                   {{"dtype", x.arg("dtype")}});
         }));
  define(table,
         {"aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)"},
         formulas([](X x) -> std::vector<Value*> {
           const std::vector<Arg> args = {x.has("dim") ? x.arg("dim") : Arg::List(),
                                          x.arg("keepdim")};
           return {x["self"]("aten.amin", args), x["self"]("aten.amax", args)};
         }));
  define(table, {"_weight_norm_interface(Tensor v, Tensor g, int dim=0) -> (Tensor, Tensor)"},
         formulas(weight_norm));
  define(table,
         {"_weight_norm_interface_backward(Tensor grad_w, Tensor saved_v, Tensor saved_g, Tensor "
          "saved_norms, int dim) -> (Tensor, Tensor)"},
         formulas(weight_norm_backward));
  define(table,
         {"avg_pool1d(Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=0, bool "
          "ceil_mode=False, bool count_include_pad=True)"},
         on_a_line("aten.avg_pool2d"));
  define(table, {"adaptive_avg_pool1d(Tensor self, int[1] output_size)"},
         on_a_line("aten._adaptive_avg_pool2d"));
  define(table,
         {"upsample_nearest2d.vec(Tensor input, SymInt[]? output_size, float[]? scale_factors)"},
         upsample_by_list("aten.upsample_nearest2d"));
  define(table,
         {"upsample_bilinear2d.vec(Tensor input, SymInt[]? output_size, bool align_corners, "
          "float[]? scale_factors)"},
         upsample_by_list("aten.upsample_bilinear2d"));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
