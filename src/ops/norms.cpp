// Layer, batch and group norm. Each takes its variance around the mean, which is safe at any scale.
#include "ops/registry.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;
using Dims = std::vector<int>;

struct Statistics {
  Var mean;
  Var centered;
  Var variance;
  Var inverse_deviation;
};

Statistics statistics(const Var& x, const Dims& dims, const Real& epsilon) {
  // Those of an empty batch stay finite, so that the parameters' gradients are zeros.
  const Sym count = max(x.count(dims), 1);
  const Var mean = x.sum(dims) / count;
  const Var centered = x - mean;
  const Var variance = square(centered).sum(dims) / count;
  return {mean, centered, variance, (variance + epsilon)("aten.rsqrt")};
}

// The gradient of x, given that of (x - mean) * inverse_deviation.
Var normalization_gradient(const Var& gradient, const Var& normalized, const Var& inverse_deviation,
                           const Dims& dims) {
  return (gradient - gradient.mean(dims) - normalized * (gradient * normalized).mean(dims)) *
         inverse_deviation;
}

// Under autocast, capture records statistics as half where eager keeps them in f32. Backward takes
// what they were before forward's decomposition rounded them to fit that record.
Var operand_unrounded(Builder& builder, const Call& call, std::string_view name) {
  const bool is_statistic = name == "mean" || name == "rstd";
  const Node* copy = is_statistic ? call.value(name)->producer() : nullptr;
  if (copy == nullptr || copy->op().name() != "graphopt.copy.default" ||
      !is_half(call.type(name).dtype) || copy->call().type("self").dtype != DType::F32) {
    return Var::widened(builder, call, name);
  }
  return {builder, copy->call().value("self")};
}

bool wants(const Call& call, size_t result) {
  return call.arg("output_mask").as<Arg::List>().at(result).as<bool>();
}

// Half inputs may come with f32 parameters, whose gradients are f32 too.
DType parameter_dtype(const Call& call) {
  for (const char* name : {"weight", "bias", "running_mean"}) {
    if (call.has(name)) return call.type(name).dtype;
  }
  return call.type("input").dtype;
}

bool is_on_gpu(const Call& call) { return call.type("input").device != "cpu"; }

DType statistic_dtype(const Call& call) {
  return is_on_gpu(call) ? compute_dtype(call.type("input").dtype) : parameter_dtype(call);
}

void check_parameters(const Call& call, const Shape& sizes) {
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    if (call.has(name)) require_same_sizes(call, call.type(name).sizes, sizes);
  }
}

Types gradient_types(const Call& call, const TensorType& input, const Shape& parameter_sizes) {
  require_same_sizes(call, call.type("grad_out").sizes, input.sizes);
  const TensorType parameter = contiguous_type(parameter_dtype(call), parameter_sizes);
  Types types = {input, parameter, parameter};
  for (size_t i = 0; i < types.size(); ++i) {
    if (!wants(call, i)) types[i].reset();
  }
  return types;
}

bool has_elements(const Call& call) {
  return is_float(call.type("input").dtype) && call.type("input").numel() != 0;
}

Types infer_layer_norm(const Call& call) {
  const TensorType& input = call.type("input");
  Shape sizes = part(input.sizes, 0, first_normalized_dim(call));
  sizes.resize(input.rank(), 1);
  const TensorType statistic = contiguous_type(statistic_dtype(call), sizes);
  return {contiguous_type(input.dtype, input.sizes), statistic, statistic};
}

Values decompose_layer_norm(Builder& builder, const Call& call) {
  const Var x = Var::widened(builder, call, "input");
  const Statistics s =
      statistics(x, dim_range(first_normalized_dim(call), x.type().rank()), call.real("eps"));
  const Var y = (s.centered * s.inverse_deviation)
                    .times_optional(Var::widened(builder, call, "weight"))
                    .plus_optional(Var::widened(builder, call, "bias"));
  return {y, s.mean, s.inverse_deviation};
}

Types infer_layer_norm_backward(const Call& call) {
  const TensorType& input = call.type("input");
  first_normalized_dim(call);
  return gradient_types(call, contiguous_type(input.dtype, input.sizes),
                        call.syms("normalized_shape"));
}

Values decompose_layer_norm_backward(Builder& builder, const Call& call) {
  const auto operand = [&](const char* name) { return operand_unrounded(builder, call, name); };
  const Var gradient = operand("grad_out");
  const Var inverse_deviation = operand("rstd");
  const Var normalized = (operand("input") - operand("mean")) * inverse_deviation;
  const int first = first_normalized_dim(call);
  const Dims rows = dim_range(0, first);
  const Shape sizes = call.syms("normalized_shape");
  return {normalization_gradient(gradient.times_optional(operand("weight")), normalized,
                                 inverse_deviation, dim_range(first, gradient.type().rank())),
          (gradient * normalized).sum(rows).reshape(sizes), gradient.sum(rows).reshape(sizes)};
}

// Batch norm's tensors, widened, with those of one value per channel shaped to broadcast.
class Channels {
 public:
  Channels(Builder& builder, const Call& call)
      : builder_(builder), call_(call), input_(call.type("input")) {}

  Var operator[](const char* name) const {
    return Var::widened(builder_, call_, name, compute_dtype(input_.dtype))
        .reshape(replaced(Shape(input_.rank(), 1), 1, input_.sizes[1]));
  }
  [[nodiscard]] Dims other_dims() const { return joined({0}, dim_range(2, input_.rank())); }
  [[nodiscard]] Var flat(const Var& value) const { return value.reshape({input_.sizes[1]}); }

 private:
  Builder& builder_;
  const Call& call_;
  const TensorType& input_;
};

TensorType batch_norm_type(const Call& call) {
  const TensorType& input = call.type("input");
  require_rank(input, 2, std::max(input.rank(), 2));
  check_parameters(call, {input.sizes[1]});
  return dense_type(input.dtype, input.sizes, suggested_order(input));
}

Types infer_batch_norm(const Call& call) {
  const TensorType output = batch_norm_type(call);
  if (!call.flag("training") && !(call.has("running_mean") && call.has("running_var"))) {
    fail("batch norm needs running statistics unless it is training");
  }
  // Outside training, only a GPU gives the statistics that it used.
  const TensorType statistic = contiguous_type(
      statistic_dtype(call), {call.flag("training") || is_on_gpu(call) ? output.sizes[1] : 0});
  Types types = {output, statistic, statistic};
  types.resize(call.op().schema.results.size(),
               contiguous_type(parameter_dtype(call), {output.sizes[1]}));
  return types;
}

Values decompose_batch_norm(Builder& builder, const Call& call) {
  const Channels channels(builder, call);
  const Var x = Var::widened(builder, call, "input");
  const auto output = [&](const Var& centered, const Var& inverse_deviation) {
    return (centered * inverse_deviation.times_optional(channels["weight"]))
        .plus_optional(channels["bias"]);
  };
  Values results;
  if (call.flag("training")) {
    const Statistics s = statistics(x, channels.other_dims(), call.real("eps"));
    results = {output(s.centered, s.inverse_deviation), channels.flat(s.mean),
               channels.flat(s.inverse_deviation)};
    if (call.has("running_mean")) {
      const Sym elements = x.count(channels.other_dims());
      const Real count(elements);
      // An empty batch leaves the running statistics as they are.
      const Real momentum = call.real("momentum") * Real(min(elements, 1));
      const auto blend = [&](const char* name, const Var& current) {
        return channels.flat(current * momentum + channels[name] * (1.0 - momentum));
      };
      results.push_back(blend("running_mean", s.mean));
      results.push_back(blend("running_var", s.variance * (count / (count - 1.0))));
    }
  } else {
    const Var mean = channels["running_mean"];
    const Var inverse_deviation = (channels["running_var"] + call.real("eps"))("aten.rsqrt");
    const auto used = [&](const Var& statistic) {
      return is_on_gpu(call) ? channels.flat(statistic) : x("aten.new_empty", {Shape{0}});
    };
    results = {output(x - mean, inverse_deviation), used(mean), used(inverse_deviation),
               call.value("running_mean"), call.value("running_var")};
  }
  results.resize(call.op().schema.results.size());
  return results;
}

Values decompose_batch_norm_backward(Builder& builder, const Call& call) {
  const Channels channels(builder, call);
  const bool trains = call.flag("train");
  const Dims dims = channels.other_dims();
  const Var gradient = Var::widened(builder, call, "grad_out");
  const Var centered =
      Var::widened(builder, call, "input") - channels[trains ? "save_mean" : "running_mean"];
  const Var inverse_deviation =
      trains ? channels["save_invstd"] : (channels["running_var"] + call.real("eps"))("aten.rsqrt");
  const Var sum = gradient.sum(dims);
  const Var dot = (gradient * centered).sum(dims);
  const Var scale = inverse_deviation.times_optional(channels["weight"]);
  Var input_gradient = gradient;
  if (trains) {
    const Sym count = gradient.count(dims);
    const Var mean = sum / count;
    const Var slope = dot * square(inverse_deviation) / count;
    input_gradient = gradient - mean - centered * slope;
  }
  return {input_gradient * scale, channels.flat(dot * inverse_deviation), channels.flat(sum)};
}

// Group norm sees its input as [batch, groups, channels per group, ...].
class Groups {
 public:
  explicit Groups(const Call& call) : sizes_(call.type("input").sizes) {
    require_rank(call.type("input"), 2, std::max<int>(call.type("input").rank(), 2));
    const Sym& groups = call.sym("group");
    call.require(less(0, groups), "a group");
    call.require(equal(mod(sizes_[1], groups), 0), "groups of equal size");
    check_parameters(call, {sizes_[1]});
    sizes_ =
        joined({sizes_[0], groups, floordiv(sizes_[1], groups)}, part(sizes_, 2, sizes_.size()));
  }

  [[nodiscard]] const Shape& sizes() const { return sizes_; }
  [[nodiscard]] Dims dims_from(int first) const {
    return dim_range(first, static_cast<int>(sizes_.size()));
  }
  [[nodiscard]] Shape statistic_sizes() const { return part(sizes_, 0, 2); }
  [[nodiscard]] Var statistic(const Var& value) const { return padded(value, statistic_sizes()); }
  [[nodiscard]] Var parameter(const Var& value) const {
    return padded(value, {1, sizes_[1], sizes_[2]});
  }

 private:
  [[nodiscard]] Var padded(const Var& value, Shape sizes) const {
    sizes.resize(sizes_.size(), 1);
    return value.reshape(sizes);
  }

  Shape sizes_;
};

Types infer_group_norm(const Call& call) {
  const TensorType statistic =
      contiguous_type(parameter_dtype(call), Groups(call).statistic_sizes());
  return {batch_norm_type(call), statistic, statistic};
}

Values decompose_group_norm(Builder& builder, const Call& call) {
  const Groups groups(call);
  const auto operand = [&](const char* name) { return Var::widened(builder, call, name); };
  const Statistics s =
      statistics(operand("input").reshape(groups.sizes()), groups.dims_from(2), call.real("eps"));
  const Var y =
      (s.centered * s.inverse_deviation.times_optional(groups.parameter(operand("weight"))))
          .plus_optional(groups.parameter(operand("bias")));
  return {y.reshape(call.type("input").sizes), s.mean.reshape(groups.statistic_sizes()),
          s.inverse_deviation.reshape(groups.statistic_sizes())};
}

// One pass takes two sums per channel, from which all the rest follows.
Values decompose_group_norm_backward(Builder& builder, const Call& call) {
  const Groups groups(call);
  const auto operand = [&](const char* name) { return operand_unrounded(builder, call, name); };
  const Var gradient = operand("grad_out").reshape(groups.sizes());
  const Var weight = groups.parameter(operand("weight"));
  const Var inverse_deviation = groups.statistic(operand("rstd"));
  const Var normalized =
      (operand("input").reshape(groups.sizes()) - groups.statistic(operand("mean"))) *
      inverse_deviation;
  const Var sum = gradient.sum(groups.dims_from(3));
  const Var dot = (gradient * normalized).sum(groups.dims_from(3));
  const auto group_mean = [&](const Var& sums) {
    return sums.times_optional(weight).sum({2}) / gradient.count(groups.dims_from(2));
  };
  const Var input_gradient =
      (gradient.times_optional(weight) - group_mean(sum) - normalized * group_mean(dot)) *
      inverse_deviation;
  const Shape& sizes = call.type("input").sizes;
  return {input_gradient.reshape(sizes), dot.sum({0}).reshape({sizes[1]}),
          sum.sum({0}).reshape({sizes[1]})};
}

Types infer_channel_norm_backward(const Call& call) {
  const TensorType input = batch_norm_type(call);
  return gradient_types(call, input, {input.sizes[1]});
}

// Half inputs may have all their parameters in f32 instead.
bool has_valid_norm_parameters(const Call& call) {
  const ParameterNames parameters = {"weight", "bias", "running_mean", "running_var"};
  const DType input = call.type("input").dtype;
  return dtype_among(parameters, {input})(call) ||
         (is_half(input) && dtype_among(parameters, {DType::F32})(call));
}

std::vector<Requirement> requirements() {
  return {
      {"native_layer_norm native_group_norm _native_batch_norm_legit "
       "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
       has_valid_norm_parameters},
  };
}

}  // namespace

void define_norms(OpTable& table) {
  const auto norm = [&](std::string_view head, Types (*infer)(const Call&),
                        Values (*decompose)(Builder&, const Call&),
                        std::string_view more_results = "") {
    define(table, {fmt::format("{} -> (Tensor, Tensor, Tensor{})", head, more_results)},
           {.infer = infer, .covers = has_elements, .decompose = decompose});
  };
  norm(
      "native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, "
      "float eps)",
      infer_layer_norm, decompose_layer_norm);
  norm(
      "native_layer_norm_backward(Tensor grad_out, Tensor input, SymInt[] normalized_shape, Tensor "
      "mean, Tensor rstd, "
      "Tensor? weight, Tensor? bias, bool[3] output_mask)",
      infer_layer_norm_backward, decompose_layer_norm_backward);
  norm(
      "_native_batch_norm_legit_functional(Tensor input, Tensor? weight, Tensor? bias, Tensor "
      "running_mean, "
      "Tensor running_var, bool training, float momentum, float eps)",
      infer_batch_norm, decompose_batch_norm, ", Tensor running_mean_out, Tensor running_var_out");
  norm(
      "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias, Tensor "
      "running_mean, "
      "Tensor running_var, float momentum, float eps)",
      infer_batch_norm, decompose_batch_norm);
  norm(
      "_native_batch_norm_legit.no_stats(Tensor input, Tensor? weight, Tensor? bias, bool "
      "training, float momentum, float eps)",
      infer_batch_norm, decompose_batch_norm);
  norm(
      "native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, Tensor? "
      "running_mean, Tensor? running_var, "
      "Tensor? save_mean, Tensor? save_invstd, bool train, float eps, bool[3] output_mask)",
      infer_channel_norm_backward, decompose_batch_norm_backward);
  norm(
      "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt "
      "HxW, int group, float eps)",
      infer_group_norm, decompose_group_norm);
  norm(
      "native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, Tensor rstd, Tensor? "
      "weight, SymInt N, "
      "SymInt C, SymInt HxW, int group, bool[3] output_mask)",
      infer_channel_norm_backward, decompose_group_norm_backward);
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
