// The arguments that eager's CPU kernels insist on, beyond what tracing checks. A call that fails
// one of these tests is left to libtorch, which raises eager's own error when the graph runs. So a
// test that is too strict costs only speed.
#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "ops/checks.h"
#include "ops/registry.h"

namespace graphopt::ops {
namespace {

using Names = std::vector<std::string_view>;
using Test = std::function<bool(const Call&)>;

// Those of the named arguments that the call has, and that are tensors.
std::vector<DType> dtypes_of(const Call& call, const Names& names) {
  std::vector<DType> dtypes;
  for (const std::string_view name : names) {
    call.arg(name).for_each_value([&](const Value* v) { dtypes.push_back(v->type().dtype); });
  }
  return dtypes;
}

DType result_of(const Call& call) { return call.op().infer(call).at(0).value().dtype; }

Test one_dtype(Names names) {
  return [names = std::move(names)](const Call& call) {
    const std::vector<DType> dtypes = dtypes_of(call, names);
    return std::ranges::adjacent_find(dtypes, std::not_equal_to()) == dtypes.end();
  };
}

Test dtype_among(Names names, std::vector<DType> allowed) {
  return [names = std::move(names), allowed = std::move(allowed)](const Call& call) {
    return std::ranges::all_of(dtypes_of(call, names),
                               [&](DType dtype) { return std::ranges::count(allowed, dtype) > 0; });
  };
}

Test floats(Names names) {
  return dtype_among(std::move(names), {DType::F16, DType::BF16, DType::F32, DType::F64});
}

Test no_bool(Names names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::count(dtypes_of(call, names), DType::Bool) == 0 &&
           std::ranges::none_of(names,
                                [&](auto name) { return call.arg(name).template is<bool>(); });
  };
}

Test rank_within(const char* name, int lowest, int highest) {
  return [=](const Call& call) {
    return !call.arg(name).is<Value*>() ||
           (call.type(name).rank() >= lowest && call.type(name).rank() <= highest);
  };
}

// It holds for a call without the argument.
Test number(const char* name, bool (*holds)(double)) {
  return [=](const Call& call) {
    return !call.arg(name).is_number() || holds(call.real(name).example());
  };
}

// As c10::overflows, which lets a negative integer wrap around in an unsigned type.
bool fits(const Arg& number, DType dtype) {
  if (!number.is_number() || dtype == DType::Bool || !is_native(dtype)) return true;
  if (number.is<Sym>() && dtype == DType::I64) return true;
  const double value = number.to_real().example();
  if (!std::isfinite(value)) return is_float(dtype);
  const auto [lowest, highest] = finite_range(dtype);
  return value <= highest && value >= (lowest == 0 && number.is<Sym>() ? -highest : lowest);
}

// For numbers that the kernel converts to the result's own dtype.
Test fit_the_result(Names names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::all_of(names, [&](std::string_view name) {
      return !call.arg(name).is_number() || fits(call.arg(name), result_of(call));
    });
  };
}

// For those that it converts to the dtype that it computes in.
Test fit_the_arithmetic(Names names) {
  return [names = std::move(names)](const Call& call) {
    return std::ranges::all_of(names, [&](std::string_view name) {
      return fits(call.arg(name), compute_dtype(result_of(call)));
    });
  };
}

bool has_fitting_alpha(const Call& call) {
  const Arg& alpha = call.arg("alpha");
  if (alpha.is<Sym>() && alpha.is_number(1)) return true;
  const DType dtype = result_of(call);
  return fits(alpha, dtype) && (is_float(dtype) || !alpha.is<Real>()) &&
         (dtype == DType::Bool || !alpha.is<bool>());
}

bool has_valid_exponent(const Call& call) {
  const Arg& exponent = call.arg("exponent");
  return !exponent.is<Sym>() || is_float(result_of(call)) || exponent.as<Sym>().example() >= 0;
}

// Half inputs may have all their parameters in f32 instead.
bool has_valid_norm_parameters(const Call& call) {
  const Names parameters = {"weight", "bias", "running_mean", "running_var"};
  const DType input = call.type("input").dtype;
  return dtype_among(parameters, {input})(call) ||
         (is_half(input) && dtype_among(parameters, {DType::F32})(call));
}

bool pads_at_most_half_a_window(const Call& call) {
  const int dims = call.op().name().find("3d") == std::string::npos ? 2 : 3;
  const std::vector<int64_t> kernel = per_dim(call, "kernel_size", dims);
  const std::vector<int64_t> padding = per_dim(call, "padding", dims);
  return std::ranges::equal(padding, kernel, [](int64_t p, int64_t k) { return p <= k / 2; });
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

bool has_valid_lerp_weight(const Call& call) {
  return rank_within("weight", 0, 0)(call) || one_dtype({"self", "weight"})(call);
}

bool does_not_narrow(const Call& call) {
  return promote(call.type("self").dtype, result_of(call)) == result_of(call);
}

// Eager computes these losses in place, in a tensor like the target.
bool fits_the_target(const Call& call) {
  const Shape& target = call.type("target").sizes;
  const auto fits_dim = [](const Sym& a, const Sym& b) {
    return a == 1 || a.example() == b.example();
  };
  return std::ranges::all_of(Names{"self", "weight", "pos_weight"}, [&](std::string_view name) {
    if (!call.has(name)) return true;
    const Shape& sizes = call.type(name).sizes;
    return sizes.size() <= target.size() &&
           std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(), fits_dim);
  });
}

bool steps_towards_the_end(const Call& call) {
  const auto given = [&](const char* name, double otherwise) {
    return call.has(name) ? call.real(name).example() : otherwise;
  };
  return (given("end", 0) - given("start", 0)) * given("step", 1) >= 0;
}

struct Requirement {
  std::string_view ops;  // ATen's names without their overloads, between spaces
  Test test;
};

std::vector<Requirement> dtype_requirements() {
  const std::vector<DType> indices = {DType::I64, DType::I32};
  constexpr std::string_view kScatters = "scatter scatter_add scatter_reduce";
  constexpr std::string_view kNll = "nll_loss_forward nll_loss2d_forward";
  return {
      {"addmm baddbmm addmv", one_dtype({"self", "mat1", "batch1", "mat", "vec"})},
      {"lerp", one_dtype({"self", "end"})},
      {"lerp", has_valid_lerp_weight},
      {"binary_cross_entropy_with_logits", floats({"target"})},
      {"linalg_vector_norm", does_not_narrow},
      {"addcmul trace reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
       "replication_pad2d replication_pad3d",
       no_bool({"self"})},
      {"index_put _unsafe_index_put", one_dtype({"self", "values"})},
      {"index_add index_copy masked_scatter", one_dtype({"self", "source"})},
      {"index_fill", one_dtype({"self", "value"})},  // libtorch checks that another's value fits
      {kScatters, one_dtype({"self", "src"})},
      {"binary_cross_entropy", one_dtype({"self", "target"})},
      {kNll, one_dtype({"self", "weight"})},
      {"_prelu_kernel", one_dtype({"self", "weight"})},
      {"convolution linear", one_dtype({"input", "bias"})},
      {"grid_sampler_2d", one_dtype({"input", "grid"})},
      {"_cdist_forward", one_dtype({"x1", "x2"})},
      {"native_layer_norm native_group_norm _native_batch_norm_legit "
       "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training",
       has_valid_norm_parameters},
      {"embedding index _unsafe_index index_put _unsafe_index_put",
       dtype_among({"indices"}, indices)},
      {"gather index_select index_add", dtype_among({"index"}, indices)},
      {kScatters, dtype_among({"index"}, indices)},
      {"index_copy index_fill take", dtype_among({"index"}, {DType::I64})},
      {"nll_loss_forward", dtype_among({"target"}, {DType::I64, DType::U8})},
      {"nll_loss2d_forward", dtype_among({"target"}, {DType::I64})},
      {"masked_fill masked_scatter", dtype_among({"mask"}, {DType::Bool})},
      {"where", dtype_among({"condition"}, {DType::Bool, DType::U8})},
      {"sub rsub", no_bool({"self", "other"})},
      {"abs argmax argmin bmm ceil dot floor hardtanh mm mv relu round threshold trunc vdot",
       no_bool({"self"})},
      {"linalg_vector_norm std std_mean var var_mean _pdist_forward", floats({"self"})},
      {"_cdist_forward", floats({"x1"})},
      {"mean", [](const Call& call) { return is_float(dtype_or(call, call.type("self").dtype)); }},
  };
}

std::vector<Requirement> number_requirements() {
  const auto is_not_negative = [](double x) { return x >= 0; };
  const auto is_not_zero = [](double x) { return x != 0; };
  return {
      {"add sub rsub", has_fitting_alpha},
      {"full full_like new_full", fit_the_result({"fill_value"})},
      {"fill masked_fill constant_pad_nd scatter index_fill threshold", fit_the_result({"value"})},
      {"clamp clamp_min clamp_max hardtanh", fit_the_result({"min", "max", "min_val", "max_val"})},
      {"index_add addr addmv", fit_the_result({"alpha", "beta"})},
      {"hardshrink softshrink", fit_the_result({"lambd"})},
      {"pow", fit_the_result({"exponent"})},
      {"pow", has_valid_exponent},
      {"scalar_tensor", fit_the_arithmetic({"s"})},
      {"addcmul addcdiv lerp", fit_the_arithmetic({"value", "weight"})},
      {"addmm baddbmm elu celu softplus threshold leaky_relu",
       fit_the_arithmetic(
           {"alpha", "beta", "scale", "input_scale", "threshold", "negative_slope"})},
      {"clamp", [](const Call& call) { return call.has("min") || call.has("max"); }},
      {"softshrink", number("lambd", is_not_negative)},
      {"eye", number("n", is_not_negative)},
      {"eye", number("m", is_not_negative)},
      {"narrow_copy", number("length", is_not_negative)},
      {"arange", steps_towards_the_end},
      {"celu", number("alpha", is_not_zero)},
      {"smooth_l1_loss", number("beta", is_not_negative)},
      {"huber_loss", number("delta", [](double x) { return x > 0; })},
      {"_cdist_forward _pdist_forward", number("p", is_not_negative)},
      {"avg_pool2d avg_pool3d", number("divisor_override", is_not_zero)},
      {"avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices",
       pads_at_most_half_a_window},
      {"convolution", has_valid_output_padding},
  };
}

std::vector<Requirement> shape_requirements() {
  return {
      {"binary_cross_entropy binary_cross_entropy_with_logits", fits_the_target},
      {"masked_fill index_fill", rank_within("value", 0, 0)},
      {"index_fill", rank_within("index", 0, 1)},
      {"trace", rank_within("self", 2, 2)},
      {"reflection_pad1d replication_pad1d", rank_within("self", 2, 3)},
      {"reflection_pad2d replication_pad2d", rank_within("self", 3, 4)},
      {"reflection_pad3d replication_pad3d", rank_within("self", 4, 5)},
  };
}

}  // namespace

void restrict_to_valid_calls(OpTable& table) {
  for (const auto& [ops, test] :
       joined(joined(dtype_requirements(), number_requirements()), shape_requirements())) {
    for (const auto name : std::views::split(ops, ' ')) {
      const std::vector<const Op*> overloads =
          table.overloads("aten." + std::string(name.begin(), name.end()));
      invariant(!overloads.empty(), "that a requirement names a built-in op");
      for (const Op* overload : overloads) {
        Op op = *overload;
        op.covers = [test, others = op.covers](const Call& call) {
          return (!others || others(call)) && test(call);
        };
        table.add(std::move(op));
      }
    }
  }
}

}  // namespace graphopt::ops
