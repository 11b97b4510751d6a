#include <limits>

#include "ops/registry.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Dims = const std::vector<int>&;

std::vector<int> softmax_dims(const Call& call, const TensorType& type) {
  const int dim = call.dim("dim", type.rank());
  return type.rank() == 0 ? std::vector<int>() : std::vector{dim};
}

// `formula` gets the operand less its maximum, and that maximum.
Op softmax(Var (*formula)(const Var&, const Var&, Dims)) {
  const auto dtype = [](const Call& call) {
    return dtype_or(call, call.flag("half_to_float") ? DType::F32 : call.type("self").dtype);
  };
  return {.infer = [=](const Call& call) -> Types {
            softmax_dims(call, call.type("self"));
            return {contiguous_type(dtype(call), call.type("self").sizes)};
          },
          .covers = [=](const Call& call) { return is_float(dtype(call)); },
          .decompose = [=](Builder& builder, const Call& call) -> std::vector<Value*> {
            const Var self =
                Var(builder, call.value("self")).to(dtype(call)).to(compute_dtype(dtype(call)));
            if (self.type().numel() == 0) return {self};
            const std::vector<int> dims = softmax_dims(call, self.type());
            const Var highest = self.amax(dims);
            return {formula(self - highest, highest, dims)};
          }};
}

Var probabilities(const Var& shifted, const Var& /*highest*/, Dims dims) {
  const Var weights = shifted("aten.exp");
  return weights * weights.sum(dims)("aten.reciprocal");
}

Var log_probabilities(const Var& shifted, const Var& /*highest*/, Dims dims) {
  return shifted - shifted("aten.exp").sum(dims)("aten.log");
}

// A row that is masked out whole gives zeros.
Var safe_probabilities(const Var& shifted, const Var& highest, Dims dims) {
  return probabilities(shifted, highest, dims)
      .where(differs(highest, -std::numeric_limits<double>::infinity()), 0);
}

// A loss's gradient has one entry per row, so its sum needs no pass over the row.
Var row_sums(const Var& gradient, Dims dims) {
  const Node* producer = static_cast<Value*>(gradient)->producer();
  const bool is_one_hot = producer != nullptr &&
                          producer->op().name() == "graphopt.one_hot.default" &&
                          dims == std::vector{producer->call().dim("dim", gradient.type().rank())};
  return is_one_hot ? gradient.with(producer->call().value("self")) : gradient.sum(dims);
}

Op softmax_backward(Var (*formula)(const Var& gradient, const Var& output, Dims)) {
  return {.infer = [](const Call& call) -> Types {
            const TensorType& gradient = call.type("grad_output");
            require_same_sizes(call, gradient.sizes, call.type("output").sizes);
            softmax_dims(call, gradient);
            return {contiguous_type(call.arg("input_dtype").as<DType>(), gradient.sizes)};
          },
          .covers = first_is_float,
          .decompose = [=](Builder& builder, const Call& call) -> std::vector<Value*> {
            const Var gradient = Var::widened(builder, call, "grad_output");
            return {formula(gradient, Var::widened(builder, call, "output"),
                            softmax_dims(call, gradient.type()))};
          }};
}

}  // namespace

void define_softmax(OpTable& table) {
  define(table, {"_softmax(Tensor self, int dim, bool half_to_float)"}, softmax(probabilities));
  define(table, {"_log_softmax(Tensor self, int dim, bool half_to_float)"},
         softmax(log_probabilities));
  define(table, {"_safe_softmax(Tensor self, int dim, ScalarType? dtype=None)"},
         softmax(safe_probabilities));
  define(table,
         {"_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType "
          "input_dtype)"},
         softmax_backward([](const Var& gradient, const Var& output, Dims dims) {
           return output * (gradient - (gradient * output).sum(dims));
         }));
  define(table,
         {"_log_softmax_backward_data(Tensor grad_output, Tensor output, int dim, ScalarType "
          "input_dtype)"},
         softmax_backward([](const Var& gradient, const Var& output, Dims dims) {
           return gradient - output("aten.exp") * row_sums(gradient, dims);
         }));
}

}  // namespace graphopt::ops
