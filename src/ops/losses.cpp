#include <algorithm>

#include "ops/checks.h"
#include "ops/expansion.h"
#include "ops/gathered.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

enum class Reduction : uint8_t { None, Mean, Sum };

Reduction reduction_of(const Call& call) {
  const int64_t code = call.integer("reduction");
  if (code < 0 || code > 2) fail("{} is not a reduction", code);
  return static_cast<Reduction>(code);
}

Var total(const Var& losses) { return losses.sum(dim_range(0, losses.type().rank())).reshape({}); }

// The scores are [classes], [batch, classes] or [batch, classes, height, width].
int class_dim(const TensorType& scores) { return scores.rank() == 1 ? 0 : 1; }

Shape target_sizes(const Call& call) {
  const TensorType& scores = call.type("self");
  require_rank(scores, 1, 4);
  Shape sizes = scores.sizes;
  sizes.erase(sizes.begin() + class_dim(scores));
  if (call.type("target").rank() != std::ssize(sizes))
    fail<UnsupportedError>("a batch of one without its dim");
  require_same_sizes(call, sizes, call.type("target").sizes);
  if (call.has("weight"))
    require_same_sizes(call, call.type("weight").sizes, {scores.sizes[class_dim(scores)]});
  return sizes;
}

// The targets, shaped to broadcast against the scores.
struct Targets {
  Var counts;   // whether each is not ignored
  Var classes;  // 0 where ignored
  Var weights;  // absent if the call has none
};

Targets read_targets(Builder& builder, const Call& call) {
  const TensorType& scores = call.type("self");
  const Var given =
      Var(builder, call.value("target")).to(DType::I64)("aten.unsqueeze", {class_dim(scores)});
  const Var counts = differs(given, call.arg("ignore_index"));
  const Var classes = given.where(counts, 0);
  Var weights = Var::widened(builder, call, "weight");
  if (weights.is_present()) {
    weights = weights("aten.index_select", {0, classes.reshape({classes.type().numel()})})
                  .reshape(classes.sizes());
  }
  return {counts, classes, weights};
}

Types infer_nll(const Call& call) {
  const DType dtype = call.type("self").dtype;
  const Shape sizes = target_sizes(call);
  return {contiguous_type(dtype, reduction_of(call) == Reduction::None ? sizes : Shape()),
          contiguous_type(dtype, {})};
}

Values decompose_nll(Builder& builder, const Call& call) {
  const Targets targets = read_targets(builder, call);
  const Var scores(builder, call.value("self"));
  const DType dtype = compute_dtype(scores.dtype());
  const Var picked = scores("aten.gather", {class_dim(scores.type()), targets.classes}).to(dtype);
  const Var losses = (-picked).times_optional(targets.weights).where(targets.counts, 0);
  if (reduction_of(call) == Reduction::None && scores.type().rank() > 1) {
    return {losses.reshape(target_sizes(call)), losses.scalar(0)};
  }
  const Var weight = total(targets.weights.is_present() ? targets.weights.where(targets.counts, 0)
                                                        : targets.counts.to(dtype));
  return {reduction_of(call) == Reduction::Mean ? total(losses) / weight : total(losses), weight};
}

Values decompose_nll_backward(Builder& builder, const Call& call) {
  const Targets targets = read_targets(builder, call);
  Var gradient = Var::widened(builder, call, "grad_output");
  if (reduction_of(call) == Reduction::None) gradient = gradient.reshape(targets.classes.sizes());
  if (reduction_of(call) == Reduction::Mean)
    gradient = gradient / Var::widened(builder, call, "total_weight");
  const TensorType& scores = call.type("self");
  const int dim = class_dim(scores);
  const Var picked = (-gradient).times_optional(targets.weights).where(targets.counts, 0);
  return {picked("graphopt.one_hot", {targets.classes, dim, scores.sizes[dim]})};
}

TensorType one_hot_type(const Call& call) {
  const TensorType& values = call.type("self");
  require_same_sizes(call, values.sizes, call.type("index").sizes);
  const int dim = call.dim("dim", values.rank());
  if (values.rank() == 0 || values.sizes[dim] != 1)
    fail("{} must have size 1 in dim {}", values, dim);
  return contiguous_type(values.dtype, replaced(values.sizes, dim, call.sym("size")));
}

Expr one_hot_element(Lowering& lowering, const Node& node, const Index& index) {
  const Call call = node.call();
  const int dim = call.dim("dim", static_cast<int>(index.size()));
  const Index row = replaced<Sym>(index, dim, 0);
  const Sym hot = lowering.checked_index(lowering.read(call.value("index"), row), call.sym("size"),
                                         false, "a loss's target");
  return select(lowering.holds(equal(index[dim], hot)), lowering.read(call.value("self"), row),
                zero_of(node));
}

TensorType unreduced_type(const Call& call) {
  const std::array operands = {call.type("self"), call.type("target")};
  const std::array<Arg, 2> values = {call.arg("self"), call.arg("target")};
  return elementwise_type(result_dtype(values, call.graph().default_dtype),
                          broadcast_sizes(call, operands[0].sizes, operands[1].sizes), operands);
}

using LossFormula = Var (*)(Builder&, const Call&, const Var& self, const Var& target);

Op elementwise_loss(LossFormula formula) {
  return {.infer = [](const Call& call) -> Types {
            const TensorType type = unreduced_type(call);
            return {reduction_of(call) == Reduction::None ? type : contiguous_type(type.dtype, {})};
          },
          .covers = first_is_float,
          .decompose = [=](Builder& builder, const Call& call) -> Values {
            const Var losses = formula(builder, call, Var::widened(builder, call, "self"),
                                       Var::widened(builder, call, "target"));
            if (reduction_of(call) == Reduction::None) return {losses};
            return {reduction_of(call) == Reduction::Mean ? total(losses) / losses.type().numel()
                                                          : total(losses)};
          }};
}

// `slope` is the loss's derivative by "self".
Op elementwise_loss_backward(LossFormula slope) {
  return {.infer = [](const Call& call) -> Types {
            return {contiguous_type(call.type("self").dtype, unreduced_type(call).sizes)};
          },
          .covers = first_is_float,
          .decompose = [=](Builder& builder, const Call& call) -> Values {
            Var gradient = Var::widened(builder, call, "grad_output");
            if (reduction_of(call) == Reduction::Mean)
              gradient = gradient / call.type("self").numel();
            return {slope(builder, call, Var::widened(builder, call, "self"),
                          Var::widened(builder, call, "target")) *
                    gradient};
          }};
}

// Eager bounds the logarithms and the denominator, so that a certain mistake costs a finite amount.
Var cross_entropy(Builder& builder, const Call& call, const Var& self, const Var& target) {
  const auto bounded = [](const Var& logarithm) { return logarithm("aten.clamp_min", {-100}); };
  Var loss = (target - 1.0) * bounded((-self)("aten.log1p")) - target * bounded(self("aten.log"));
  loss = checked(loss, is_probability(self), "all elements of input should be between 0 and 1");
  loss = checked(loss, is_probability(target), "all elements of target should be between 0 and 1");
  return loss.times_optional(Var::widened(builder, call, "weight"));
}

Var cross_entropy_slope(Builder& builder, const Call& call, const Var& self, const Var& target) {
  return ((self - target) / ((-self + 1.0) * self)("aten.clamp_min", {1e-12}))
      .times_optional(Var::widened(builder, call, "weight"));
}

// Huber's loss is the smooth L1 loss times its width.
Real width(const Call& call) { return call.real(call.has("beta") ? "beta" : "delta"); }

Var smooth_distance(Builder& /*builder*/, const Call& call, const Var& self, const Var& target) {
  const Var distance = (self - target)("aten.abs");
  const Var loss =
      (square(distance) * 0.5 / width(call))
          .where(distance("aten.lt.Scalar", {width(call)}), distance - width(call) * 0.5);
  return call.has("delta") ? loss * width(call) : loss;
}

Var smooth_distance_slope(Builder& /*builder*/, const Call& call, const Var& self,
                          const Var& target) {
  const Var difference = self - target;
  if (call.has("delta")) return difference("aten.clamp", {Real(-1.0) * width(call), width(call)});
  return (difference / width(call))
      .where(difference("aten.abs")("aten.lt.Scalar", {width(call)}), difference("aten.sign"));
}

Var logits_cross_entropy(Builder& builder, const Call& call, const Var& self, const Var& target) {
  Var log_sigmoid = self("aten.log_sigmoid_forward");
  if (call.has("pos_weight"))
    log_sigmoid = log_sigmoid * ((Var::widened(builder, call, "pos_weight") - 1.0) * target + 1.0);
  return ((-target + 1.0) * self - log_sigmoid)
      .times_optional(Var::widened(builder, call, "weight"));
}

Var expand_one_hot(const Operands& x) {
  const Var wide = x["self"]("aten.expand", {result_type(x).sizes});
  return wide.where(equals(wide.positions(x.dim("dim", wide.type().rank())), x.arg("index")), 0);
}

// Eager computes these losses in place, in a tensor like the target.
bool fits_the_target(const Call& call) {
  const Shape& target = call.type("target").sizes;
  const auto fits_dim = [](const Sym& a, const Sym& b) {
    return a == 1 || a.example() == b.example();
  };
  return std::ranges::all_of(
      ParameterNames{"self", "weight", "pos_weight"}, [&](std::string_view name) {
        if (!call.has(name)) return true;
        const Shape& sizes = call.type(name).sizes;
        return sizes.size() <= target.size() &&
               std::equal(sizes.rbegin(), sizes.rend(), target.rbegin(), fits_dim);
      });
}

std::vector<Requirement> requirements() {
  return {
      {"binary_cross_entropy_with_logits", all_floats({"target"})},
      {"binary_cross_entropy", one_dtype({"self", "target"})},
      {"nll_loss_forward nll_loss2d_forward", one_dtype({"self", "weight"})},
      {"nll_loss_forward", dtype_among({"target"}, {DType::I64, DType::U8})},
      {"nll_loss2d_forward", dtype_among({"target"}, {DType::I64})},
      {"smooth_l1_loss", number_satisfies("beta", is_not_negative)},
      {"huber_loss", number_satisfies("delta", [](double x) { return x > 0; })},
      {"binary_cross_entropy binary_cross_entropy_with_logits", fits_the_target},
  };
}

}  // namespace

void define_losses(OpTable& table) {
  constexpr std::string_view kNll =
      "Tensor self, Tensor target, Tensor? weight, int reduction, SymInt ignore_index";
  for (const char* name : {"nll_loss", "nll_loss2d"}) {
    define(table,
           {fmt::format("{}_forward({}) -> (Tensor output, Tensor total_weight)", name, kNll)},
           {.infer = infer_nll, .covers = first_is_float, .decompose = decompose_nll});
    define(table,
           {fmt::format("{}_backward(Tensor grad_output, {}, Tensor total_weight)", name, kNll)},
           {.infer = [](const Call& call) -> Types {
              target_sizes(call);
              return {contiguous_type(call.type("self").dtype, call.type("self").sizes)};
            },
            .covers = first_is_float,
            .decompose = decompose_nll_backward});
  }
  // Widens a dim of size 1, with each value at its index and zeros around it.
  define(table, {"graphopt::one_hot(Tensor self, Tensor index, int dim, SymInt size)"},
         expanding(gathered(one_hot_type, one_hot_element), expand_one_hot));

  define(table, {"mse_loss(Tensor self, Tensor target, int reduction=Mean)"},
         elementwise_loss([](Builder&, const Call&, const Var& self, const Var& target) {
           return square(self - target);
         }));
  define(table,
         {"mse_loss_backward(Tensor grad_output, Tensor self, Tensor target, int reduction)"},
         elementwise_loss_backward([](Builder&, const Call&, const Var& self, const Var& target) {
           return (self - target) * 2;
         }));
  define(table,
         {"binary_cross_entropy_with_logits(Tensor self, Tensor target, Tensor? weight=None, "
          "Tensor? pos_weight=None, "
          "int reduction=Mean)"},
         elementwise_loss(logits_cross_entropy));
  define(
      table,
      {"binary_cross_entropy(Tensor self, Tensor target, Tensor? weight=None, int reduction=Mean)"},
      elementwise_loss(cross_entropy));
  define(table,
         {"binary_cross_entropy_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? "
          "weight=None, int reduction=Mean)"},
         elementwise_loss_backward(cross_entropy_slope));
  for (const auto& [name, width] : {std::pair("smooth_l1_loss", "beta"), {"huber_loss", "delta"}}) {
    const std::string parameters =
        fmt::format("Tensor self, Tensor target, int reduction=Mean, float {}=1.0", width);
    define(table, {fmt::format("{}({})", name, parameters)}, elementwise_loss(smooth_distance));
    define(table,
           {fmt::format("{}_backward(Tensor grad_output, {})", name, without_defaults(parameters))},
           elementwise_loss_backward(smooth_distance_slope));
  }
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
