// Convolutions. Their routines work channels-last, and take padding on each side separately.
#include <algorithm>

#include "ops/registry.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

constexpr std::string_view kGeometry =
    "SymInt groups, bool transposed, int[] stride, int[] dilation, SymInt[] before, SymInt[] after";

// The arguments that kGeometry names.
struct Geometry {
  Sym groups;
  bool transposed;
  Shape stride, dilation, before, after;

  // From either ATen's arguments or our own.
  static Geometry of(const Call& call, int dims) {
    const auto list = [&](const char* name) {
      Shape values = call.syms(name);
      if (values.size() == 1) values.resize(dims, values[0]);
      if (std::ssize(values) != dims)
        fail("'{}' needs {} entries, not {}", name, dims, values.size());
      return values;
    };
    const bool is_aten = call.has("padding");
    Geometry geometry{call.sym("groups"),
                      call.flag("transposed"),
                      list("stride"),
                      list("dilation"),
                      list(is_aten ? "padding" : "before"),
                      list(is_aten ? "padding" : "after")};
    call.require(less(0, geometry.groups), "a group");
    for (int d = 0; d < dims; ++d) {
      call.require(less(0, geometry.stride[d]) && less(0, geometry.dilation[d]) &&
                       less_equal(0, geometry.before[d]),
                   "a positive stride and dilation, and padding that is not negative");
      if (is_aten && geometry.transposed)
        geometry.after[d] = geometry.after[d] - list("output_padding")[d];
    }
    return geometry;
  }

  [[nodiscard]] std::vector<Arg> after_args(std::vector<Arg> operands) const {
    return joined(std::move(operands), {groups, transposed, stride, dilation, before, after});
  }
  [[nodiscard]] Routines::Window window() const {
    return {.groups = groups,
            .is_transposed = transposed,
            .stride = stride,
            .dilation = dilation,
            .padding_before = before};
  }
};

Shape output_sizes(const Call& call, const Shape& input, const Shape& weight) {
  const int dims = static_cast<int>(weight.size()) - 2;
  if (dims < 1 || dims > 3 || input.size() != weight.size())
    fail<UnsupportedError>("a convolution of this rank");
  if (input[1] == 0 || weight[0] == 0) fail<UnsupportedError>("a convolution without channels");
  const Geometry g = Geometry::of(call, dims);
  require_same_sizes(call, {input[1]}, {g.transposed ? weight[0] : weight[1] * g.groups});
  call.require(equal(mod(weight[0], g.groups), 0), "groups of equal size");
  Shape sizes = {input[0], g.transposed ? weight[1] * g.groups : weight[0]};
  for (int d = 0; d < dims; ++d) {
    const Sym reach = g.dilation[d] * (weight[2 + d] - 1) + 1;
    const Sym padding = g.before[d] + g.after[d];
    sizes.push_back(g.transposed ? (input[2 + d] - 1) * g.stride[d] + reach - padding
                                 : floordiv(input[2 + d] + padding - reach, g.stride[d]) + 1);
    call.require(less(0, sizes.back()), "a kernel that fits its input");
  }
  return sizes;
}

DimOrder eager_order(const Call& call) {
  const DimOrder order = suggested_order(call.type("input"));
  return order != row_major(call.type("input").rank()) ? order
                                                       : suggested_order(call.type("weight"));
}

Types infer_convolution(const Call& call) {
  const TensorType& input = call.type("input");
  const Shape sizes = output_sizes(call, input.sizes, call.type("weight").sizes);
  require_same_dtype(input, call.type("weight"));
  if (call.has("bias")) require_same_sizes(call, call.type("bias").sizes, {sizes[1]});
  return {dense_type(input.dtype, sizes,
                     call.has("padding") ? eager_order(call) : channels_last(input.rank()))};
}

// An input without the zeros around it, which the routine then supplies for nothing.
struct Unpadded {
  Value* input;
  Geometry geometry;
  Shape pad;  // what was taken off, as constant_pad_nd has it
};

Unpadded absorb_padding(const Call& call) {
  Value* input = call.value("input");
  const int dims = input->type().rank() - 2;
  Unpadded plain{input, Geometry::of(call, dims), {}};
  const Node* padder = input->producer();
  if (padder == nullptr || padder->op().name() != "aten.constant_pad_nd.default" ||
      padder->is_opaque || plain.geometry.transposed || !padder->call().arg("value").is_number(0)) {
    return plain;
  }
  Unpadded absorbed{padder->call().value("self"), plain.geometry, padder->call().syms("pad")};
  if (std::ssize(absorbed.pad) > 2 * dims || absorbed.input->type().numel() == 0) return plain;
  for (size_t i = 0; i < absorbed.pad.size(); ++i) {
    const size_t d = dims - 1 - i / 2;
    Sym& side = (i % 2 == 0 ? absorbed.geometry.before : absorbed.geometry.after)[d];
    side = side + absorbed.pad[i];
    // Beyond the kernel's reach, the fast routines give up.
    const Sym reach = plain.geometry.dilation[d] * (call.type("weight").sizes[2 + d] - 1);
    if (!always(less_equal(0, absorbed.pad[i]) && less_equal(side, reach))) return plain;
  }
  return absorbed;
}

Values decompose_convolution(Builder& builder, const Call& call) {
  const Unpadded unpadded = absorb_padding(call);
  const Var bias = Var::widened(builder, call, "bias", call.type("input").dtype);
  return {builder.call("graphopt.convolution",
                       unpadded.geometry.after_args({unpadded.input, call.value("weight"), bias}))};
}

bool wants(const Call& call, size_t result) {
  return call.arg("output_mask").as<Arg::List>().at(result).as<bool>();
}

Types infer_convolution_backward(const Call& call) {
  const TensorType& input = call.type("input");
  const TensorType& weight = call.type("weight");
  const Shape sizes = output_sizes(call, input.sizes, weight.sizes);
  require_same_sizes(call, call.type("grad_output").sizes, sizes);
  Types types(3);
  if (wants(call, 0)) types[0] = dense_type(input.dtype, input.sizes, eager_order(call));
  if (wants(call, 1)) types[1] = dense_type(weight.dtype, weight.sizes, eager_order(call));
  if (wants(call, 2)) types[2] = contiguous_type(weight.dtype, {sizes[1]});
  return types;
}

// The gradient of the padding's zeros is left out only if all that happens to it is to be cut off.
bool only_cuts_off(const Value& gradient, const Shape& pad) {
  return gradient.exits().empty() && std::ranges::all_of(gradient.users(), [&](const Node* user) {
           return user->op().name() == "aten.constant_pad_nd.default" &&
                  std::ranges::equal(user->call().syms("pad"), pad, {}, {},
                                     [](const Sym& side) { return -side; });
         });
}

Values decompose_convolution_backward(Builder& builder, const Call& call) {
  const Var gradient(builder, call.value("grad_output"));
  Value* weight = call.value("weight");
  const Unpadded unpadded = absorb_padding(call);
  const int rank = gradient.type().rank();
  Values results(3);
  if (wants(call, 0)) {
    const bool skips_padding =
        !unpadded.pad.empty() && only_cuts_off(*builder.position()->result(), unpadded.pad);
    const Value* input = skips_padding ? unpadded.input : call.value("input");
    const Geometry geometry = skips_padding ? unpadded.geometry : Geometry::of(call, rank - 2);
    results[0] = gradient("graphopt.convolution_input_gradient",
                          geometry.after_args({weight, input->type().sizes}));
    if (skips_padding)
      results[0] = builder.call("aten.constant_pad_nd", {results[0], unpadded.pad});
  }
  if (wants(call, 1)) {
    results[1] = gradient("graphopt.convolution_weight_gradient",
                          unpadded.geometry.after_args({unpadded.input, weight->type().sizes}));
  }
  if (wants(call, 2)) {
    results[2] = gradient.to(compute_dtype(gradient.dtype()))
                     .sum(joined({0}, dim_range(2, rank)))
                     .reshape({gradient.sizes()[1]});
  }
  return results;
}

// `Routine` is Routines::Convolution or one of its gradients, with its tensors filled in.
template <class Routine>
void call_routine(Routine routine, Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const TensorType& result = node.result()->type();
  routine.window = Geometry::of(call, result.rank() - 2).window();
  // Each weight meets each pixel of the output; if transposed, each pixel of the input.
  const auto operand_or_result = [&](const char* name) {
    return call.has(name) ? call.type(name) : result;
  };
  const Shape pixels = operand_or_result(call.flag("transposed") ? "input" : "grad_output").sizes;
  lowering.call(
      {.description = std::move(routine),
       .flops = 2 * operand_or_result("weight").numel() * product(replaced<Sym>(pixels, 1, 1))});
}

// cuDNN takes a weight only in its activations' order. A generated kernel makes that copy, together
// with any cast, and forward and backward share it.
Strided weight_of(Lowering& lowering, const Call& call) {
  return lowering.operand(call.value("weight"),
                          lowering.is_for_gpu() ? Layout::ChannelsLast : Layout::Any);
}

void lower_convolution(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  Routines::Convolution routine{
      .input = lowering.operand(call.value("input"), Layout::ChannelsLast),
      .weight = weight_of(lowering, call)};
  if (call.has("bias")) routine.bias = lowering.operand(call.value("bias"), Layout::Contiguous);
  routine.out = lowering.allocate(node.result());
  call_routine(std::move(routine), lowering, node);
}

void lower_input_gradient(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const Routines::ConvolutionInputGradient routine{
      .grad_out = lowering.operand(call.value("grad_output"), Layout::ChannelsLast),
      .weight = weight_of(lowering, call),
      .grad_input = lowering.allocate(node.result())};
  call_routine(routine, lowering, node);
}

void lower_weight_gradient(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const Routines::ConvolutionWeightGradient routine{
      .grad_out = lowering.operand(call.value("grad_output"), Layout::ChannelsLast),
      .input = lowering.operand(call.value("input"), Layout::ChannelsLast),
      .grad_weight =
          lowering.is_for_gpu()
              ? lowering.allocate(node.result(), channels_last(node.result()->type().rank()))
              : lowering.allocate(node.result())};
  call_routine(routine, lowering, node);
}

// A gradient's sizes are an argument, since strides can hide a convolution's last rows.
Types infer_gradient(const Call& call) {
  const TensorType& gradient = call.type("grad_output");
  const Shape sizes = call.syms("size");
  const bool of_input = call.has("weight");
  require_same_dtype(gradient, call.type(of_input ? "weight" : "input"));
  require_same_sizes(call, gradient.sizes,
                     of_input ? output_sizes(call, sizes, call.type("weight").sizes)
                              : output_sizes(call, call.type("input").sizes, sizes));
  return {dense_type(gradient.dtype, sizes,
                     of_input ? channels_last(gradient.rank()) : row_major(gradient.rank()))};
}

bool has_valid_output_padding(const Call& call) {
  const auto at = [&](const char* name, size_t dim) {
    const Shape values = call.syms(name);
    return values.empty() ? 0 : values[std::min(dim, values.size() - 1)].example();
  };
  for (size_t dim = 0; dim < call.syms("output_padding").size(); ++dim) {
    const int64_t padding = at("output_padding", dim);
    const int64_t limit = std::max(at("stride", dim), at("dilation", dim));
    if (padding < 0 || (call.flag("transposed") && padding >= limit)) return false;
  }
  return true;
}

std::vector<Requirement> requirements() {
  return {
      {"convolution", one_dtype({"input", "bias"})},
      {"convolution", has_valid_output_padding},
  };
}

}  // namespace

void define_convolutions(OpTable& table) {
  constexpr std::string_view kSettings =
      "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] "
      "output_padding, SymInt groups";
  define(
      table, {fmt::format("convolution(Tensor input, Tensor weight, Tensor? bias, {})", kSettings)},
      {.infer = infer_convolution, .covers = first_is_float, .decompose = decompose_convolution});
  define(table,
         {fmt::format("convolution_backward(Tensor grad_output, Tensor input, Tensor weight, "
                      "SymInt[]? bias_sizes, {}, "
                      "bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
                      kSettings)},
         {.infer = infer_convolution_backward,
          .covers = first_is_float,
          .decompose = decompose_convolution_backward});
  define(table,
         {fmt::format("graphopt::convolution(Tensor input, Tensor weight, Tensor? bias, {})",
                      kGeometry)},
         {.infer = infer_convolution, .covers = first_is_float, .lower = lower_convolution});
  define(table,
         {fmt::format("graphopt::convolution_input_gradient(Tensor grad_output, Tensor weight, "
                      "SymInt[] size, {})",
                      kGeometry)},
         {.infer = infer_gradient, .covers = first_is_float, .lower = lower_input_gradient});
  define(table,
         {fmt::format("graphopt::convolution_weight_gradient(Tensor grad_output, Tensor input, "
                      "SymInt[] size, {})",
                      kGeometry)},
         {.infer = infer_gradient, .covers = first_is_float, .lower = lower_weight_gradient});
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
