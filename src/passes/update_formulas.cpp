#include "passes/update_formulas.h"

#include "loops/expr.h"

namespace graphopt {
namespace {

using ops::Var;

Var wide(const Var& x) { return x.to(compute_dtype(x.dtype())); }

Var plus_scaled(const Var& x, const Var& y, double alpha) {
  return x("aten.add.Tensor", {y}, {{"alpha", alpha}});
}

Var one_minus(const Var& x) { return x("aten.rsub.Scalar", {1.0}); }

Var count_of(const UpdateOperands& x) { return x.state("step", contiguous_type(DType::F32, {})); }

// Replaces a part of the state by `formula` of it, and returns that.
template <class Formula>
Var advance(Update& update, const UpdateOperands& x, std::string_view name,
            const Formula& formula) {
  const Var old = x.state(name, x.parameter.type());
  const Var advanced = formula(old);
  update.state.emplace_back(old, advanced);
  return advanced;
}

Update update_by(const Optimizer::Sgd& sgd, double decay, const UpdateOperands& x) {
  Update update;
  Var direction = decay == 0 ? x.gradient : plus_scaled(x.gradient, x.parameter, decay);
  if (sgd.momentum != 0) {
    const Var count = count_of(x);
    update.count = count;
    const Var momentum = advance(update, x, "momentum_buffer", [&](const Var& old) {
      const Var later = plus_scaled(old * sgd.momentum, direction, 1 - sgd.dampening);
      // The first step takes the gradient undamped.
      return sgd.dampening == 0 ? later : direction.where(equals(count, 0), later);
    });
    direction = sgd.nesterov ? plus_scaled(direction, momentum, sgd.momentum) : momentum;
  }
  const DType dtype = x.parameter.dtype();
  update.parameter = (wide(x.parameter) - wide(direction) * wide(x.rate.to(dtype))).to(dtype);
  return update;
}

Update update_by(const Optimizer::Adam& adam, double decay, const UpdateOperands& x) {
  Update update;
  Var parameter = x.parameter;
  Var gradient = x.gradient;
  if (decay != 0 && adam.decoupled_weight_decay) {
    parameter = scaled_by(parameter, one_minus(x.rate * decay));
  } else if (decay != 0) {
    gradient = plus_scaled(gradient, parameter, decay);
  }
  const Var mean = advance(update, x, "exp_avg", [&](const Var& old) {
    return old("aten.lerp.Scalar", {gradient, 1 - adam.beta1});
  });
  Var mean_square = advance(update, x, "exp_avg_sq", [&](const Var& old) {
    return (old * adam.beta2)("aten.addcmul", {gradient, gradient}, {{"value", 1 - adam.beta2}});
  });
  if (adam.amsgrad) {
    mean_square = advance(update, x, "max_exp_avg_sq",
                          [&](const Var& old) { return old("aten.maximum", {mean_square}); });
  }

  // Eager computes these scalars in Python, and so in f64.
  const Var count = count_of(x);
  update.count = count;
  const Var step = (count + 1.0).to(DType::F64);
  const auto bias_correction = [&](double beta) {
    return one_minus(step.scalar(beta)("aten.pow.Tensor_Tensor", {step}));
  };
  const DType dtype = parameter.dtype();
  const Var step_size = (x.rate / bias_correction(adam.beta1)).to(compute_dtype(dtype));
  const Var root_correction = bias_correction(adam.beta2)("aten.sqrt").to(compute_dtype(dtype));

  const Var divisor = (wide(mean_square("aten.sqrt")) / root_correction).to(dtype) + adam.eps;
  update.parameter = (wide(parameter) - wide(mean) * step_size / wide(divisor)).to(dtype);
  return update;
}

}  // namespace

Update build_update(const Optimizer::Group& group, const UpdateOperands& operands) {
  UpdateOperands x = operands;
  if (group.maximize) x.gradient = -x.gradient;
  return std::visit([&](const auto& kind) { return update_by(kind, group.weight_decay, x); },
                    group.algorithm);
}

Var norm_of(const Var& gradient) {
  return square(wide(gradient))("aten.sum.default")("aten.sqrt").to(gradient.dtype());
}

Var clipping_factor(const std::vector<Var>& norms, double limit) {
  DType dtype = norms.front().dtype();
  Var squares = square(norms.front().to(DType::F64));
  for (size_t i = 1; i < norms.size(); ++i) {
    dtype = promote(dtype, norms[i].dtype());
    squares = squares + square(norms[i].to(DType::F64));
  }
  constexpr double kEpsilon = 1e-6;  // as in clip_grad_norm_
  const Var total = squares("aten.sqrt").to(dtype);
  return ((total + kEpsilon)("aten.reciprocal") * limit)("aten.clamp_max.default", {1.0});
}

Var scaled_by(const Var& tensor, const Var& factor) {
  return (wide(tensor) * factor.to(compute_dtype(tensor.dtype()))).to(tensor.dtype());
}

}  // namespace graphopt
