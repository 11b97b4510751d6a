// What torch.optim and clip_grad_norm_ compute, as nodes. Each rounds where eager does.
#pragma once

#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "format/optimizer.h"
#include "ops/var.h"

namespace graphopt {

struct UpdateOperands {
  ops::Var parameter;
  ops::Var gradient;
  ops::Var rate;  // an f64 scalar
  // The input with a part of this parameter's state, such as "exp_avg", and with that type.
  std::function<ops::Var(std::string_view, const TensorType&)> state;
};

struct Update {
  Value* parameter = nullptr;
  std::vector<std::pair<Value*, Value*>> state;  // each input with its new value
  Value* count = nullptr;                        // the input that counts the steps, if there is one
};

// The new parameter is the last node that it builds. It leaves the count as it is.
Update build_update(const Optimizer::Group& group, const UpdateOperands& operands);

ops::Var norm_of(const ops::Var& gradient);
// The factor that brings the norm of all the gradients down to `limit`.
ops::Var clipping_factor(const std::vector<ops::Var>& norms, double limit);
// `factor` is a scalar of any floating dtype. The result has the tensor's.
ops::Var scaled_by(const ops::Var& tensor, const ops::Var& factor);

}  // namespace graphopt
