// Adaptive average pooling, whose windows follow from the sizes on both sides.
#include "ops/formula.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

// Averages `x` along `dim` from `inputs` to `outputs` elements, or spreads a gradient the other
// way.
Var resampled(X call, const Var& x, int dim, const Sym& inputs, const Sym& outputs,
              bool is_backward) {
  const int rank = x.type().rank() + 1;
  const auto along = [&](int place, const Sym& size) {
    return call.arange(size).reshape(replaced(Shape(rank, 1), place, size));
  };
  const Var output = along(is_backward ? dim + 1 : dim, outputs);
  const Var input = along(is_backward ? dim : dim + 1, inputs);
  const Var start = (output * inputs)("aten.floor_divide", {outputs});
  const Var end = (output * inputs + Arg(inputs + outputs - 1))("aten.floor_divide", {outputs});
  const Var is_inside =
      input("aten.ge.Tensor", {start})("aten.logical_and", {input("aten.lt.Tensor", {end})});
  return (x("aten.unsqueeze", {dim}) / (end - start).to(x.dtype()))
      .where(is_inside, 0)("aten.sum.dim_IntList", {dim + 1});
}

Op adaptive_pool(int dims, bool is_backward) {
  Op op = formula([=](X x) {
    const TensorType& input = x.type("self");
    require_rank(input, dims + 1, dims + 2);
    const Shape wanted = is_backward ? x["grad_output"].sizes() : x.syms("output_size");
    if (!is_float(input.dtype) || std::ssize(wanted) < dims)
      fail("it has no formula for this call");
    const int first = input.rank() - dims;
    const Shape outputs = part(wanted, wanted.size() - dims, wanted.size());
    Shape kernel;
    for (int d = 0; d < dims; ++d) {
      x.require(less(0, outputs[d]) && less(0, input.sizes[first + d]), "sizes above 0");
      const Sym length = floordiv(input.sizes[first + d], outputs[d]);
      if (length.is_constant() && length * outputs[d] == input.sizes[first + d])
        kernel.push_back(length);
    }
    if (std::ssize(kernel) == dims) {
      const std::string plain = fmt::format("aten.avg_pool{}d", dims);
      return is_backward ? x.call(plain + "_backward", {x["grad_output"], x["self"], kernel, kernel,
                                                        Shape(dims), false, true, Arg()})
                         : x.call(plain, {x["self"], kernel});
    }
    Var result = x.wide(is_backward ? "grad_output" : "self");
    for (int d = 0; d < dims; ++d)
      result = resampled(x, result, first + d, input.sizes[first + d], outputs[d], is_backward);
    return result.to(input.dtype);
  });
  op.infer = [contiguous = op.infer](const Call& call) -> Types {
    const TensorType type = contiguous(call).at(0).value();
    return {dense_type(type.dtype, type.sizes, suggested_order(call.type("self")))};
  };
  return op;
}

}  // namespace

void define_windows(OpTable& table) {
  for (const int d : {2, 3}) {
    define(table, {fmt::format("_adaptive_avg_pool{0}d(Tensor self, SymInt[{0}] output_size)", d)},
           adaptive_pool(d, false));
    define(table,
           {fmt::format("_adaptive_avg_pool{}d_backward(Tensor grad_output, Tensor self)", d)},
           adaptive_pool(d, true));
  }
}

}  // namespace graphopt::ops
