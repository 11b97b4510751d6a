// Ops that write to chosen elements, as formulas of the plain scatters and lookups.
#include <map>

#include "ops/formula.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

Var flat(const Var& x) { return x.reshape({x.type().numel()}); }

// For each element, how many that are set come before it; or `spare` where it is not set itself.
Var ranks(const Var& mask, const Sym& spare) {
  return (flat(mask)("aten.cumsum", {0}) - Arg(1)).where(flat(mask), spare);
}

Var masked_scatter(X x) {
  const Shape sizes = broadcast_sizes(x, x["self"].sizes(), x["mask"].sizes());
  const Var mask = x["mask"]("aten.expand", {sizes});
  // One more element lets the others look something up even in an empty source.
  const Var source = flat(x["source"])("aten.constant_pad_nd", {Shape{1, 0}});
  const Var chosen = source("aten.index_select", {0, ranks(mask, -1) + Arg(1)});
  return chosen.reshape(sizes).where(mask, x["self"]);
}

Var masked_scatter_backward(X x) {
  const Var gradient = x["grad_output"];
  const Sym count = product(x.syms("sizes"));
  const Var places = ranks(x["mask"]("aten.expand", {gradient.sizes()}), count);
  const Var gathered = gradient("aten.new_zeros", {Shape{count + 1}})("aten.scatter.src",
                                                                      {0, places, flat(gradient)});
  return gathered("aten.slice.Tensor", {0, 0, count}).reshape(x.syms("sizes"));
}

Var scatter_reduce(X x) {
  static const std::map<std::string, std::pair<const char*, Combiner>> ways = {
      {"sum", {"aten.scatter_add", Combiner::Sum}},
      {"mean", {"aten.scatter_add", Combiner::Sum}},
      {"prod", {"graphopt.scatter_product", Combiner::Product}},
      {"amax", {"graphopt.scatter_max", Combiner::Max}},
      {"amin", {"graphopt.scatter_min", Combiner::Min}}};
  const auto& name = x.arg("reduce").as<std::string>();
  if (!ways.contains(name) || x["self"].dtype() == DType::Bool)
    fail("it has no formula for this call");
  const auto [op, combiner] = ways.at(name);
  const auto scatter = [&](const char* way, const Var& into, const Arg& what) {
    return into(way, {x.arg("dim"), x["index"], what});
  };
  Var total = x.wide("self");
  if (!x.flag("include_self")) {
    const Expr start = identity(combiner, total.dtype());
    total = scatter("aten.scatter.value", total,
                    is_float(total.dtype()) ? Arg(start->real) : Arg(start->index));
  }
  total = scatter(op, total, x.wide("src"));
  if (name != "mean") return total.to(x["self"].dtype());
  const Var own = total("aten.new_full", {total.sizes(), x.flag("include_self") ? 1 : 0});
  const Var counts =
      scatter(op, own, total("aten.new_ones", {x["index"].sizes()}))("aten.clamp_min", {1});
  return (is_float(total.dtype()) ? total / counts : total("aten.floor_divide", {counts}))
      .to(x["self"].dtype());
}

Var index_fill(X x) {
  const Var self = x["self"];
  require_rank(self.type(), 1, std::max(self.type().rank(), 1));
  Arg::List indices(x.dim("dim", self.type().rank()));
  indices.emplace_back(flat(x["index"]));
  return self("aten.index_put",
              {indices, x.arg("value").is<Value*>() ? x["value"].to(self.dtype())
                                                    : self.scalar(x.arg("value"))});
}

Var on_diagonal(X x, const Var& values, const Shape& sizes) {
  return values("aten.diagonal_backward", {sizes, x.arg("offset"), x.arg("dim1"), x.arg("dim2")});
}

Var diagonal_scatter(X x) {
  const Var is_on = x["src"]("aten.ones_like", {}, {{"dtype", DType::Bool}});
  const Shape& sizes = x["self"].sizes();
  return on_diagonal(x, x["src"].to(x["self"].dtype()), sizes)
      .where(on_diagonal(x, is_on, sizes), x["self"]);
}

Var diag_embed(X x) {
  Shape sizes = x["self"].sizes();
  if (sizes.empty()) fail("a diagonal needs a dim");
  const Sym side = sizes.back() + std::abs(x.integer("offset"));
  const int rank = x.type("self").rank() + 1;
  const int first = x.dim("dim1", rank);
  const int second = x.dim("dim2", rank);
  if (first == second) fail("a diagonal needs two dims");
  sizes.pop_back();
  for (const int dim : {std::min(first, second), std::max(first, second)})
    sizes.insert(sizes.begin() + dim, side);
  return on_diagonal(x, x["self"], sizes);
}

std::vector<Requirement> requirements() {
  return {
      {"masked_scatter", one_dtype({"self", "source"})},
      // libtorch must check whether a value of another dtype fits.
      {"index_fill", one_dtype({"self", "value"})},
      {"scatter_reduce", one_dtype({"self", "src"})},
      {"scatter_reduce", dtype_among({"index"}, {DType::I64, DType::I32})},
      {"index_fill take", dtype_among({"index"}, {DType::I64})},
      {"masked_scatter", dtype_among({"mask"}, {DType::Bool})},
      {"index_fill", fit_the_result({"value"})},
      {"index_fill", rank_within("value", 0, 0)},
      {"index_fill", rank_within("index", 0, 1)},
  };
}

}  // namespace

void define_selections(OpTable& table) {
  define(table, {"masked_scatter(Tensor self, Tensor mask, Tensor source)"},
         formula(masked_scatter));
  define(table, {"masked_scatter_backward(Tensor grad_output, Tensor mask, SymInt[] sizes)"},
         formula(masked_scatter_backward));
  define(table,
         {"scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool "
          "include_self=True)"},
         formula(scatter_reduce));
  define(table,
         {"index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value)",
          "index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value)"},
         formula(index_fill));
  define(table, {"diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1)"},
         formula(diagonal_scatter));
  define(table, {"diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1)"},
         formula(diag_embed));
  define(table, {"take(Tensor self, Tensor index)"}, formula([](X x) {
           return flat(x["self"])("aten.index.Tensor", {Arg::List{x["index"]}});
         }));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
