// Ops that take sliding patches out of a tensor, or add them back together.
#include "ops/formula.h"

namespace graphopt::ops {
namespace {

using X = const Operands&;

// The patches of an image whose last two sizes are `plane`.
struct Patches {
  Shape kernel;
  Shape counts;
  Shape padded;
  Shape padding;      // as constant_pad_nd has it
  Arg::List indices;  // into the padded image; they broadcast to the kernel, and then the counts

  Patches(X x, const Shape& plane, size_t leading_dims) : indices(leading_dims) {
    if (plane.size() != 2) fail("an image has two sizes");
    for (const int d : {0, 1}) {
      const auto setting = [&](const char* name) { return per_dim(x, name, 2)[d]; };
      x.require(less(0, setting("kernel_size")) && less(0, setting("stride")) &&
                    less(0, setting("dilation")) && less_equal(0, setting("padding")),
                "a positive kernel, stride and dilation");
      kernel.emplace_back(setting("kernel_size"));
      padded.push_back(plane[d] + 2 * setting("padding"));
      padding.insert(padding.begin(), 2, setting("padding"));
      counts.push_back(
          floordiv(padded[d] - setting("dilation") * (kernel[d] - 1) - 1, setting("stride")) + 1);
      x.require(less(0, counts[d]), "a kernel that fits");
      const auto along = [&](int dim, const Sym& size, int64_t step) {
        return (x.arange(size) * step).reshape(replaced(Shape(4, 1), dim, size));
      };
      indices.emplace_back(along(d, kernel[d], setting("dilation")) +
                           along(2 + d, counts[d], setting("stride")));
    }
  }
};

Var im2col(X x) {
  require_rank(x.type("self"), 3, 4);
  const Shape& sizes = x["self"].sizes();
  Shape leading = part(sizes, 0, sizes.size() - 2);
  const Patches patches(x, part(sizes, leading.size(), sizes.size()), leading.size());
  leading.back() = leading.back() * product(patches.kernel);
  return x["self"]("aten.constant_pad_nd", {patches.padding})("aten.index.Tensor",
                                                              {patches.indices})
      .reshape(joined(leading, {product(patches.counts)}));
}

Var col2im(X x) {
  require_rank(x.type("self"), 2, 3);
  Shape leading = part(x["self"].sizes(), 0, x["self"].sizes().size() - 1);
  Patches patches(x, x.syms("output_size"), leading.size());
  leading.back() = floordiv(leading.back(), product(patches.kernel));
  const Var columns =
      x.wide("self").reshape(joined(joined(leading, patches.kernel), patches.counts));
  for (Sym& side : patches.padding) side = -side;
  return columns("aten.new_zeros", {joined(leading, patches.padded)})(
             "aten.index_put", {patches.indices, columns, true})("aten.constant_pad_nd",
                                                                 {patches.padding})
      .to(x["self"].dtype());
}

Var unfold_backward(X x) {
  const Shape sizes = x.syms("input_sizes");
  if (sizes.empty()) fail("a 0-dim tensor has no patches");
  const int dim = x.dim("dim", static_cast<int>(sizes.size()));
  const Var gradient = x.wide("grad_in");
  require_rank(gradient.type(), static_cast<int>(sizes.size()) + 1,
               static_cast<int>(sizes.size()) + 1);
  DimOrder order = row_major(static_cast<int>(sizes.size()));
  order.insert(order.begin() + dim + 1, static_cast<int>(sizes.size()));
  Arg::List indices(dim);
  indices.emplace_back((x.arange(gradient.sizes()[dim]) * x.arg("step"))("aten.unsqueeze", {1}) +
                       x.arange(x.sym("size")));
  return gradient("aten.new_zeros", {sizes})("aten.index_put",
                                             {indices, gradient("aten.permute", {order}), true})
      .to(x["grad_in"].dtype());
}

}  // namespace

void define_patches(OpTable& table) {
  constexpr std::string_view kWindow =
      "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride";
  define(table, {fmt::format("im2col(Tensor self, {})", kWindow)}, formula(im2col));
  define(table, {fmt::format("col2im(Tensor self, SymInt[2] output_size, {})", kWindow)},
         formula(col2im));
  define(table,
         {"unfold_backward(Tensor grad_in, SymInt[] input_sizes, int dim, int size, int step)"},
         formula(unfold_backward));
}

}  // namespace graphopt::ops
