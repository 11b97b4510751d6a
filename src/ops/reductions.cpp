// Reductions and scans. Four combiners have loops; the rest is built from them.
#include <algorithm>
#include <limits>

#include "ops/expansion.h"
#include "ops/registry.h"
#include "ops/valid_calls.h"
#include "ops/var.h"

namespace graphopt::ops {
namespace {

using Values = std::vector<Value*>;

// No dims at all mean every dim, except to any and all.
std::vector<int> reduced_dims(const Call& call) {
  const int rank = call.type("self").rank();
  if (!call.has("dim")) return dim_range(0, rank);
  const std::vector<int> dims = call.dims("dim", rank);
  const bool means_none = call.op().overload() == "dims";
  return (dims.empty() && !means_none) || rank == 0 ? dim_range(0, rank) : dims;
}

Shape reduced_sizes(const Call& call) {
  const std::vector<int> dims = reduced_dims(call);
  const Shape& from = call.type("self").sizes;
  Shape sizes;
  for (int dim = 0; dim < std::ssize(from); ++dim) {
    if (std::ranges::find(dims, dim) == dims.end()) {
      sizes.push_back(from[dim]);
    } else if (call.flag("keepdim")) {
      sizes.emplace_back(1);
    }
  }
  return sizes;
}

using DTypeRule = DType (*)(const Call&);

DType same_dtype(const Call& call) { return dtype_or(call, call.type("self").dtype); }
DType sum_dtype(const Call& call) {
  const DType dtype = call.type("self").dtype;
  require_native(dtype);
  return dtype_or(call, is_float(dtype) ? dtype : DType::I64);
}
DType truth_dtype(const Call& call) {
  return call.type("self").dtype == DType::U8 ? DType::U8 : DType::Bool;
}
DType float_dtype(const Call& call) {
  require_native(call.type("self").dtype);
  return is_float(same_dtype(call)) ? same_dtype(call) : call.graph().default_dtype;
}
DType extreme_dtype(const Call& call) {
  for (const int dim : reduced_dims(call))
    call.require(less(0, call.type("self").sizes[dim]), "elements to choose from");
  return call.type("self").dtype;
}
DType position_dtype(const Call& call) {
  extreme_dtype(call);
  return DType::I64;
}

std::function<Types(const Call&)> reduced(std::vector<DTypeRule> dtypes) {
  return [dtypes = std::move(dtypes)](const Call& call) {
    Types types;
    for (const DTypeRule dtype : dtypes)
      types.emplace_back(contiguous_type(dtype(call), reduced_sizes(call)));
    return types;
  };
}

// Eager converts to the result's dtype first, and accumulates in a wider one.
Body operand_as(Lowering& lowering, const Node& node, DType first, DType accumulator) {
  return [&lowering, self = node.call().value("self"), first, accumulator](const Index& index) {
    return cast(cast(lowering.read(self, index), first), accumulator);
  };
}

Op reduction(Combiner combiner, DTypeRule dtype) {
  return {.traits = {.reduction = true},
          .infer = reduced({dtype}),
          .lower = [=](Lowering& lowering, const Node& node) {
            const DType first = dtype == truth_dtype ? DType::Bool : node.result()->type().dtype;
            Combiner effective = combiner;
            if (first == DType::Bool && combiner == Combiner::Sum) effective = Combiner::Max;
            if (first == DType::Bool && combiner == Combiner::Product) effective = Combiner::Min;
            lowering.reduce(node.result(), node.call().type("self").sizes,
                            reduced_dims(node.call()), effective,
                            operand_as(lowering, node, first,
                                       first == DType::Bool ? DType::U8 : compute_dtype(first)));
          }};
}

Op scan(Combiner combiner) {
  return {.traits = {.reduction = true},
          .infer = [](const Call& call) -> Types {
            static_cast<void>(call.dim("dim", call.type("self").rank()));
            return {contiguous_type(sum_dtype(call), call.type("self").sizes)};
          },
          .covers = [](const Call& call) { return sum_dtype(call) != DType::Bool; },
          .lower =
              [=](Lowering& lowering, const Node& node) {
                const TensorType& type = node.result()->type();
                const DType accumulator =
                    type.dtype == DType::F32 ? DType::F64 : compute_dtype(type.dtype);
                lowering.scan(node.result(), node.call().dim("dim", type.rank()), combiner,
                              operand_as(lowering, node, type.dtype, accumulator));
              }};
}

// `build` gets the widened operand and the dims, and its results keep the reduced dims.
Op composite(std::vector<DTypeRule> dtypes,
             const std::function<std::vector<Var>(const Call&, const Var&,
                                                  const std::vector<int>&)>& build) {
  const DTypeRule first = dtypes.front();
  return {.infer = reduced(std::move(dtypes)),
          .decompose = [=](Builder& builder, const Call& call) {
            Var self(builder, call.value("self"));
            if (first != position_dtype) self = self.to(first(call));
            Values results;
            for (const Var& result :
                 build(call, self.to(compute_dtype(self.dtype())), reduced_dims(call))) {
              results.push_back(result.reshape(reduced_sizes(call)));
            }
            return results;
          }};
}

// The extreme and its first position. A NaN beats everything.
std::vector<Var> extreme(const char* op, const Var& self, const std::vector<int>& dims) {
  if (dims.empty()) return {self, self.to(DType::I64).scalar(0)};
  const Var best = self(op, {dims, true});
  Var position = self.positions(dims[0]);
  for (const int dim : std::span(dims).subspan(1))
    position = position * self.sizes()[dim] + self.positions(dim);
  const Var wins = equals(self, best)("aten.logical_or", {differs(self, self)});
  return {best, position.where(wins, self.count(dims))("aten.amin", {dims, true})};
}

Op moments(bool takes_root, bool with_mean) {
  std::vector<DTypeRule> dtypes(with_mean ? 2 : 1, float_dtype);
  return composite(dtypes, [=](const Call& call, const Var& self, const std::vector<int>& dims) {
    const Real correction = call.has("correction") ? call.real("correction") : 1.0;
    const Real freedom(Real::Kind::Max, {Real(self.count(dims)) - correction, 0.0});
    const Var mean = self.mean(dims);
    // As in eager, squares that single precision could not hold still have a root.
    const Var deviations = (self - mean).to(DType::F64);
    Var squares = square(deviations).sum(dims);
    // A single-precision mean is rounded, which adds the square of its error to each term.
    if (self.dtype() == DType::F32)
      squares = (squares - square(deviations.sum(dims)) / self.count(dims))("aten.clamp", {0});
    const Var variance = squares / freedom;
    std::vector<Var> results = {takes_root ? variance("aten.sqrt") : variance};
    if (with_mean) results.push_back(mean);
    return results;
  });
}

std::vector<Var> vector_norm(const Call& call, const Var& self, const std::vector<int>& dims) {
  const Arg& order = call.arg("ord");
  const Var magnitude = self("aten.abs");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (order.is_number(kInfinity) || order.to_real().example() < 0)
    call.require(less(0, self.count(dims)), "elements to take this norm of");
  if (order.is_number(2)) return {dims.empty() ? magnitude : square(self).sum(dims)("aten.sqrt")};
  if (order.is_number(1)) return {magnitude.sum(dims)};
  if (order.is_number(0)) return {differs(self, 0).to(self.dtype()).sum(dims)};
  if (order.is_number(kInfinity)) return {magnitude.amax(dims)};
  if (order.is_number(-kInfinity)) return {-(-magnitude).amax(dims)};
  return {magnitude("aten.pow.Tensor_Scalar", {order})
              .sum(dims)("aten.pow.Tensor_Scalar", {1.0 / order.to_real()})};
}

std::vector<Var> logsumexp(const Call& /*call*/, const Var& self, const std::vector<int>& dims) {
  const Var highest = self.amax(dims);
  const Var shift = highest.where(highest("aten.isinf")("aten.logical_not"), 0);
  return {(self - shift)("aten.exp").sum(dims)("aten.log") + shift};
}

// ATen's amax refuses an empty dim, so each gets one more element.
Value* expand_peak(Builder& builder, const Call& call) {
  const Var self(builder, call.value("self"));
  Shape pad(2 * self.sizes().size());
  for (const int dim : reduced_dims(call)) pad.rbegin()[2 * dim] = 1;
  return self("aten.constant_pad_nd", {pad, -std::numeric_limits<double>::infinity()})(
      "aten.amax", {call.arg("dim"), call.arg("keepdim")});
}

Op unless_empty(Op op) {
  op.covers = [](const Call& call) { return call.type("self").numel() != 0; };
  return op;
}

// any and all reduce bytes, and the minimum of none is 255. A bool result turns that into 1, but a
// u8 result would not, so it is covered only where the operand is never empty.
Op truth_reduction(Combiner combiner) {
  Op op = reduction(combiner, truth_dtype);
  op.covers = [](const Call& call) {
    const Sym elements = call.type("self").numel();
    return truth_dtype(call) == DType::U8 ? always(less(0, elements)) : elements != 0;
  };
  return op;
}

Var expand_total(const Operands& x) {
  return x["self"]("aten.sum.dim_IntList", {Shape()}, {{"dtype", x.arg("dtype")}});
}

Var expand_all(const Operands& x) {
  std::vector<Arg> args(x.args().begin(), x.args().end());
  args[0] = x["self"]("aten.logical_not");
  return x.call(fmt::format("aten.any.{}", x.op().overload()), std::move(args))("aten.logical_not");
}

bool does_not_narrow(const Call& call) {
  return promote(call.type("self").dtype, result_dtype_of(call)) == result_dtype_of(call);
}

std::vector<Requirement> requirements() {
  return {
      {"linalg_vector_norm", does_not_narrow},
      {"argmax argmin", no_bool({"self"})},
      {"linalg_vector_norm std std_mean var var_mean", all_floats({"self"})},
      {"mean", [](const Call& call) { return is_float(dtype_or(call, call.type("self").dtype)); }},
  };
}

}  // namespace

void define_reductions(OpTable& table) {
  using Dims = const std::vector<int>&;
  const Op sum = reduction(Combiner::Sum, sum_dtype);
  define(table, {"sum(Tensor self, *, ScalarType? dtype=None)"}, expanding(sum, expand_total));
  define(
      table,
      {"sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)"},
      sum);
  define(table,
         {"prod(Tensor self, *, ScalarType? dtype=None)",
          "prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None)"},
         reduction(Combiner::Product, sum_dtype));
  for (const auto& [name, combiner] : {std::pair("max", Combiner::Max), {"min", Combiner::Min}}) {
    const std::string values = fmt::format("aten.a{}", name);
    const Op op = reduction(combiner, extreme_dtype);
    define(table, {fmt::format("a{}(Tensor self, int[1] dim=[], bool keepdim=False)", name)}, op);
    define(table, {fmt::format("{}(Tensor self)", name)}, expanding_into(op, values));
    define(
        table,
        {fmt::format(
            "{}.dim(Tensor self, int dim, bool keepdim=False) -> (Tensor values, Tensor indices)",
            name)},
        composite({extreme_dtype, position_dtype}, [=](const Call&, const Var& self, Dims dims) {
          return extreme(values.c_str(), self, dims);
        }));
    define(table, {fmt::format("arg{}(Tensor self, int? dim=None, bool keepdim=False)", name)},
           composite({position_dtype}, [=](const Call&, const Var& self, Dims dims) {
             return std::vector{extreme(values.c_str(), self, dims)[1]};
           }));
  }
  // An amax of floats over dims that may turn out empty, for softmax and its kin.
  Op peak = reduction(Combiner::Max, same_dtype);
  peak.expand = expand_peak;
  define(table, {"graphopt::peak(Tensor self, int[] dim, bool keepdim)"}, peak);
  for (const auto& [name, op] : {std::pair("any", truth_reduction(Combiner::Max)),
                                 {"all", expanding(truth_reduction(Combiner::Min), expand_all)}}) {
    define(table,
           {fmt::format("{}(Tensor self)", name),
            fmt::format("{}.dim(Tensor self, int dim, bool keepdim=False)", name),
            fmt::format("{}.dims(Tensor self, int[]? dim=None, bool keepdim=False)", name)},
           op);
  }
  define(table, {"cumsum(Tensor self, int dim, *, ScalarType? dtype=None)"}, scan(Combiner::Sum));
  define(table, {"cumprod(Tensor self, int dim, *, ScalarType? dtype=None)"},
         scan(Combiner::Product));

  define(table,
         {"mean(Tensor self, *, ScalarType? dtype=None)",
          "mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)"},
         composite({float_dtype}, [](const Call&, const Var& self, Dims dims) {
           return std::vector{self.mean(dims)};
         }));
  constexpr std::string_view kMoments =
      ".correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False)";
  for (const auto& [name, takes_root] : {std::pair("var", false), {"std", true}}) {
    define(table, {fmt::format("{}{}", name, kMoments)}, moments(takes_root, false));
    define(table, {fmt::format("{}_mean{} -> (Tensor, Tensor)", name, kMoments)},
           moments(takes_root, true));
  }
  define(table,
         {"linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
          "ScalarType? dtype=None)"},
         unless_empty(composite({float_dtype}, vector_norm)));
  define(table, {"logsumexp(Tensor self, int[1] dim, bool keepdim=False)"},
         unless_empty(composite({float_dtype}, logsumexp)));
  restrict_to_valid_calls(table, requirements());
}

}  // namespace graphopt::ops
