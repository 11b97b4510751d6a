// Distances between the rows of matrices.
#include "ops/formula.h"
#include "ops/valid_calls.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

Var norm(X x, const Var& difference) {
  if (difference.sizes().back() == 0) fail("it has no formula for empty rows");
  return difference("aten.linalg_vector_norm", {x.arg("p"), -1})
      .to(x.args()[0].as<Value*>()->type().dtype);
}

// Counted from the end, the rows of the upper triangle have 1, 2, 3... pairs.
Var pairwise(X x) {
  require_rank(x.type("self"), 2, 2);
  const Sym& rows = x["self"].sizes()[0];
  const Sym pairs = floordiv(rows * (rows - 1), 2);
  const Var from_end = x.arange(pairs)("aten.rsub.Scalar", {pairs - 1});
  const Var later_rows =
      (((from_end * 8 + Arg(1)).to(DType::F64)("aten.sqrt") - 1.0) / 2).to(DType::I64);
  const Var later_pairs = (later_rows * (later_rows + Arg(1)))("aten.floor_divide", {2});
  const auto row = [&](const Var& index) {
    return x.wide("self")("aten.index_select", {0, index});
  };
  const Var first = row(later_rows("aten.rsub.Scalar", {rows - 2}));
  return norm(x, first - row((from_end - later_pairs)("aten.rsub.Scalar", {rows - 1})));
}

std::vector<Requirement> requirements() {
  return {
      {"_cdist_forward", one_dtype({"x1", "x2"})},
      {"_pdist_forward", all_floats({"self"})},
      {"_cdist_forward", all_floats({"x1"})},
      {"_cdist_forward _pdist_forward", number_satisfies("p", is_not_negative)},
  };
}

}  // namespace

void define_distances(OpTable& table) {
  define(table, {"_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode)"},
         formula([](X x) {
           const Var first = x.wide("x1")("aten.unsqueeze", {-2});
           return norm(x, first - x.wide("x2")("aten.unsqueeze", {-3}));
         }));
  define(table, {"_pdist_forward(Tensor self, float p=2)"}, formula(pairwise));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
