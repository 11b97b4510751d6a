// Pooling over the last two or three dims.
#include <algorithm>

#include "ops/gathered.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

int pooled_dims(const Op& op) {
  return op.base_name().find("3d") == std::string_view::npos ? 2 : 3;
}

// The windows of one call over its "self".
class Pool {
 public:
  explicit Pool(const Call& call) : input_(&call.type("self")), dims_(pooled_dims(call.op())) {
    require_rank(*input_, dims_ + 1, dims_ + 2);
    sizes_ = input_->sizes;

    const auto syms = [&](const char* name) {
      const std::vector<int64_t> values = per_dim(call, name, dims_);
      return Shape(values.begin(), values.end());
    };
    kernel_ = syms("kernel_size");
    stride_ = call.syms("stride").empty() ? kernel_ : syms("stride");
    padding_ = syms("padding");
    dilation_ = call.has("dilation") ? syms("dilation") : Shape(dims_, 1);
    for (int d = 0; d < dims_; ++d) {
      call.require(less(0, kernel_[d]) && less(0, stride_[d]) && less(0, dilation_[d]) &&
                       less_equal(0, padding_[d]),
                   "a positive kernel, stride and dilation");
      const Sym room = input_size(d) + 2 * padding_[d] - dilation_[d] * (kernel_[d] - 1) - 1;
      Sym& size = sizes_[first() + d];
      // A last window that would start in the padding is dropped.
      size = call.flag("ceil_mode") ? min(ceildiv(room, stride_[d]) + 1,
                                          ceildiv(input_size(d) + padding_[d], stride_[d]))
                                    : floordiv(room, stride_[d]) + 1;
      call.require(less(0, size), "a window that fits");
    }
  }

  [[nodiscard]] int first() const { return input_->rank() - dims_; }
  [[nodiscard]] const Shape& sizes() const { return sizes_; }
  [[nodiscard]] const Shape& kernel() const { return kernel_; }
  [[nodiscard]] Shape plane() const { return part(input_->sizes, first(), input_->rank()); }
  [[nodiscard]] TensorType type(DType dtype) const {
    return dense_type(dtype, sizes_, suggested_order(*input_));
  }
  [[nodiscard]] bool can_unroll() const {
    constexpr int64_t kLargestUnrolledWindow = 32;
    return product(kernel_).is_constant() &&
           product(kernel_).constant_term() <= kLargestUnrolledWindow;
  }

  // The input element at `tap` in the window of output `index`.
  [[nodiscard]] Index source(Index index, const Index& tap) const {
    for (int d = 0; d < dims_; ++d) index[first() + d] = start(index, d) + tap[d] * dilation_[d];
    return index;
  }
  [[nodiscard]] Condition is_inside(const Index& source) const {
    Condition inside;
    for (int d = 0; d < dims_; ++d) inside = inside && in_range(source[first() + d], input_size(d));
    return inside;
  }
  // How many elements the window of output `index` has, with or without those of the padding.
  [[nodiscard]] Sym count(const Index& index, bool with_padding) const {
    Sym count = 1;
    for (int d = 0; d < dims_; ++d) {
      const Sym margin = with_padding ? padding_[d] : 0;
      count = count * (min(start(index, d) + kernel_[d], input_size(d) + margin) -
                       max(start(index, d), -margin));
    }
    return count;
  }

  // The most windows that one input element lies in, along each dim.
  [[nodiscard]] Shape overlap() const {
    Shape counts;
    for (int d = 0; d < dims_; ++d)
      counts.push_back(stride_[d] == kernel_[d] ? 1 : ceildiv(kernel_[d], stride_[d]));
    return counts;
  }
  // The `nth` last window that could hold input `index`, and whether it does.
  [[nodiscard]] std::pair<Index, Condition> holder(const Index& index, const Index& nth) const {
    Index window = index;
    Condition holds;
    for (int d = 0; d < dims_; ++d) {
      const int dim = first() + d;
      window[dim] = floordiv(index[dim] + padding_[d], stride_[d]) - nth[d];
      holds = holds && in_range(window[dim], sizes_[dim]) &&
              less(index[dim] - start(window, d), kernel_[d]);
    }
    return {window, holds};
  }

 private:
  [[nodiscard]] const Sym& input_size(int d) const { return input_->sizes[first() + d]; }
  [[nodiscard]] Sym start(const Index& index, int d) const {
    return index[first() + d] * stride_[d] - padding_[d];
  }

  const TensorType* input_;
  int dims_;
  Shape sizes_, kernel_, stride_, padding_, dilation_;
};

// Every index within constant `sizes`, in row-major order.
std::vector<Index> all_indices(const Shape& sizes) {
  std::vector<Index> indices;
  for (int64_t i = 0; i < product(sizes).constant_term(); ++i)
    indices.push_back(delinearize(i, sizes));
  return indices;
}

// As in eager, the first of equals wins, and the last NaN.
std::pair<Expr, Expr> window_maximum(Lowering& lowering, const Node& node, const Index& index) {
  const Pool pool(node.call());
  const Value* input = node.call().value("self");
  const DType dtype = compute_dtype(input->type().dtype);
  // Narrow positions keep the vectors wide.
  const DType position_dtype =
      product(pool.plane()).bounds().max < (int64_t{1} << 31) ? DType::I32 : DType::I64;
  Expr best = identity(Combiner::Max, dtype);
  Expr position = integer(-1, position_dtype);
  for (const Index& tap : all_indices(pool.kernel())) {
    const Index source = pool.source(index, tap);
    const Expr here = cast(
        lowering.index_value(linearize(part(source, pool.first(), source.size()), pool.plane())),
        position_dtype);
    const Expr value = lowering.guarded(
        pool.is_inside(source), [&] { return cast(lowering.read(input, source), dtype); },
        identity(Combiner::Max, dtype));
    const Expr wins = (value > best) | is_nan(value);
    position =
        select(wins | (lowering.holds(pool.is_inside(source)) & (position < 0.0)), here, position);
    best = select(wins, value, best);
  }
  return {cast(best, input->type().dtype), cast(position, DType::I64)};
}

void lower_max_pool(Lowering& lowering, const Node& node) {
  lowering.materialize(node.call().value("self"));
  lowering.define(node.result(0),
                  [&](const Index& index) { return window_maximum(lowering, node, index).first; });
  lowering.define(node.result(1),
                  [&](const Index& index) { return window_maximum(lowering, node, index).second; });
}

Types infer_pool_backward(const Call& call) {
  const TensorType& input = call.type("self");
  require_same_sizes(call, call.type("grad_output").sizes, Pool(call).sizes());
  if (call.has("indices")) require_same_sizes(call, call.type("indices").sizes, Pool(call).sizes());
  return {dense_type(input.dtype, input.sizes, suggested_order(input))};
}

std::vector<Value*> decompose_max_pool_backward(Builder& builder, const Call& call) {
  const Pool pool(call);
  const auto flat = [&](const Shape& sizes) {
    return joined(part(sizes, 0, pool.first()), {product(part(sizes, pool.first(), sizes.size()))});
  };
  const Var gradient = Var::widened(builder, call, "grad_output").reshape(flat(pool.sizes()));
  const Var positions = Var(builder, call.value("indices")).reshape(gradient.sizes());
  const Shape& sizes = call.type("self").sizes;
  return {gradient("aten.new_zeros", {flat(sizes)})("aten.scatter_add", {-1, positions, gradient})
              .reshape(sizes)};
}

// Each input element looks at the windows that hold it, so nothing is zeroed first or added
// atomically.
void lower_gathered_max_pool_backward(Lowering& lowering, const Node& node) {
  for (const char* name : {"grad_output", "indices"}) lowering.materialize(node.call().value(name));
  lowering.define(node.result(), [&](const Index& index) {
    const Call call = node.call();
    const Pool pool(call);
    const Expr zero = constant(0, compute_dtype(node.result()->type().dtype));
    const Expr here =
        cast(lowering.index_value(linearize(part(index, pool.first(), index.size()), pool.plane())),
             call.type("indices").dtype);
    Expr sum;
    for (const Index& nth : all_indices(pool.overlap())) {
      const auto holder = pool.holder(index, nth);
      const auto share = [&] {
        return select(lowering.read(call.value("indices"), holder.first) == here,
                      cast(lowering.read(call.value("grad_output"), holder.first), zero->dtype),
                      zero);
      };
      const Expr term = lowering.guarded(holder.second, share, zero);
      sum = sum ? sum + term : term;
    }
    return cast(sum, node.result()->type().dtype);
  });
}

bool can_gather_max_pool_backward(const Call& call) {
  constexpr int64_t kMostWindows = 9;
  const std::vector<int64_t> dilation = per_dim(call, "dilation", pooled_dims(call.op()));
  return first_is_float(call) &&
         std::ranges::all_of(dilation, [](int64_t step) { return step == 1; }) &&
         product(Pool(call).overlap()).example() <= kMostWindows;
}

Expr divisor(Lowering& lowering, const Call& call, const Index& index, DType dtype) {
  if (call.has("divisor_override")) return integer(call.sym("divisor_override"), dtype);
  return cast(lowering.index_value(Pool(call).count(index, call.flag("count_include_pad"))), dtype);
}

void lower_average_pool(Lowering& lowering, const Node& node) {
  const Pool pool(node.call());
  const DType dtype = compute_dtype(node.result()->type().dtype);
  const auto share = [&lowering, &node, pool, dtype](const Index& index, const Index& tap) {
    const Index source = pool.source(index, tap);
    return lowering.guarded(
        pool.is_inside(source),
        [&] { return cast(lowering.read(node.call().value("self"), source), dtype); },
        constant(0, dtype));
  };
  if (product(pool.overlap()) != 1) lowering.materialize(node.call().value("self"));
  if (pool.can_unroll()) {
    return lowering.define(node.result(), [&lowering, &node, pool, dtype,
                                           share](const Index& index) {
      Expr sum;
      for (const Index& tap : all_indices(pool.kernel()))
        sum = sum ? sum + share(index, tap) : share(index, tap);
      return cast(sum / divisor(lowering, node.call(), index, dtype), node.result()->type().dtype);
    });
  }
  const size_t rank = pool.sizes().size();
  const Shape sizes = joined(pool.sizes(), pool.kernel());
  lowering.reduce(node.result(), sizes,
                  dim_range(static_cast<int>(rank), static_cast<int>(sizes.size())), Combiner::Sum,
                  [&lowering, &node, rank, dtype, share](const Index& both) {
                    const Index index = part(both, 0, rank);
                    return share(index, part(both, rank, both.size())) /
                           divisor(lowering, node.call(), index, dtype);
                  });
}

void lower_average_pool_backward(Lowering& lowering, const Node& node) {
  lowering.materialize(node.call().value("grad_output"));
  lowering.define(node.result(), [&](const Index& index) {
    const Call call = node.call();
    const Pool pool(call);
    const DType dtype = compute_dtype(node.result()->type().dtype);
    Expr sum;
    for (const Index& nth : all_indices(pool.overlap())) {
      const auto holder = pool.holder(index, nth);
      const auto share = [&] {
        return cast(lowering.read(call.value("grad_output"), holder.first), dtype) /
               divisor(lowering, call, holder.first, dtype);
      };
      const Expr term = lowering.guarded(holder.second, share, constant(0, dtype));
      sum = sum ? sum + term : term;
    }
    return cast(sum, node.result()->type().dtype);
  });
}

bool pads_at_most_half_a_window(const Call& call) {
  const int dims = pooled_dims(call.op());
  const std::vector<int64_t> kernel = per_dim(call, "kernel_size", dims);
  const std::vector<int64_t> padding = per_dim(call, "padding", dims);
  return std::ranges::equal(padding, kernel, [](int64_t p, int64_t k) { return p <= k / 2; });
}

std::vector<Requirement> requirements() {
  return {
      {"avg_pool2d avg_pool3d", number_satisfies("divisor_override", is_not_zero)},
      {"avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices",
       pads_at_most_half_a_window},
  };
}

}  // namespace

void define_pooling(OpTable& table) {
  const Op max_pool{
      .traits = {.pointwise = true},
      .infer = [](const Call& call) -> Types {
        return {Pool(call).type(call.type("self").dtype), Pool(call).type(DType::I64)};
      },
      .covers = [](const Call& call) { return first_is_float(call) && Pool(call).can_unroll(); },
      .lower = lower_max_pool};
  const Op average_pool{
      .traits = {.reduction = true},
      .infer = [](const Call& call) -> Types { return {Pool(call).type(call.type("self").dtype)}; },
      .covers = first_is_float,
      .lower = lower_average_pool};
  const Op average_pool_backward{
      .traits = {.pointwise = true},
      .infer = infer_pool_backward,
      .covers =
          [](const Call& call) {
            constexpr int64_t kMostWindows = 64;
            return first_is_float(call) && product(Pool(call).overlap()).example() <= kMostWindows;
          },
      .lower = lower_average_pool_backward};
  for (const int d : {2, 3}) {
    const std::string window =
        fmt::format("int[{0}] kernel_size, int[{0}] stride=[], int[{0}] padding=0", d);
    const std::string dilated =
        fmt::format("{}, int[{}] dilation=1, bool ceil_mode=False", window, d);
    const std::string averaged =
        window + ", bool ceil_mode=False, bool count_include_pad=True, int? divisor_override=None";
    define(
        table,
        {fmt::format("max_pool{}d_with_indices(Tensor self, {}) -> (Tensor, Tensor)", d, dilated)},
        max_pool);
    define(table,
           {fmt::format("max_pool{}d_with_indices_backward(Tensor grad_output, Tensor self, {}, "
                        "Tensor indices)",
                        d, without_defaults(dilated))},
           {.infer = infer_pool_backward,
            .covers = first_is_float,
            .decompose = decompose_max_pool_backward});
    // The same for indices of any integer type, each of which lies in its own window.
    define(
        table,
        {fmt::format(
            "graphopt::max_pool{}d_gradient(Tensor grad_output, Tensor self, {}, Tensor indices)",
            d, without_defaults(dilated))},
        {.traits = {.pointwise = true},
         .infer = infer_pool_backward,
         .covers = can_gather_max_pool_backward,
         .lower = lower_gathered_max_pool_backward});
    define(table, {fmt::format("avg_pool{}d(Tensor self, {})", d, averaged)}, average_pool);
    define(table,
           {fmt::format("avg_pool{}d_backward(Tensor grad_output, Tensor self, {})", d,
                        without_defaults(averaged))},
           average_pool_backward);
  }
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
