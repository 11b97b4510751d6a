#include "ops/var.h"

#include <numeric>

#include "loops/expr.h"
#include "ops/shapes.h"

namespace graphopt::ops {

Var Var::widened(Builder& builder, const Call& call, std::string_view name,
                 std::optional<DType> dtype) {
  if (!call.has(name)) return {builder, nullptr};
  return Var(builder, call.value(name)).to(dtype.value_or(compute_dtype(call.type(name).dtype)));
}

Var Var::operator()(std::string_view op, std::vector<Arg> rest, Keywords keywords) const {
  rest.insert(rest.begin(), value_);
  return {*builder_, builder_->call(op, std::move(rest), std::move(keywords))};
}

Var Var::to(DType dtype) const {
  return dtype == type().dtype ? *this : (*this)("aten._to_copy", {}, {{"dtype", dtype}});
}

Var Var::reshape(const Shape& sizes) const {
  if (value_ == nullptr || sizes == type().sizes) return *this;
  return {*builder_, builder_->reshape(value_, sizes)};
}

Var Var::sum(const std::vector<int>& dims) const {
  return dims.empty() ? *this : (*this)("aten.sum.dim_IntList", {dims, true});
}

Var Var::mean(const std::vector<int>& dims) const { return sum(dims) / count(dims); }

Var Var::amax(const std::vector<int>& dims) const {
  if (dims.empty()) return *this;
  return (*this)(always(less(0, count(dims))) ? "aten.amax" : "graphopt.peak", {dims, true});
}

Sym Var::count(const std::vector<int>& dims) const {
  Sym count = 1;
  for (const int dim : dims) count = count * sizes()[dim];
  return count;
}

Var Var::positions(int dim) const {
  const Var range(*builder_, builder_->call("aten.arange", {sizes()[dim]},
                                            {{"device", Tag{Tag::Kind::Device, type().device}}}));
  return range.reshape(replaced(Shape(sizes().size(), 1), dim, sizes()[dim]));
}

Var Var::scalar(const Arg& value) const {
  return {*builder_, builder_->call("aten.scalar_tensor", {value}, {{"dtype", dtype()}})};
}

Var Var::where(const Var& condition, const Arg& otherwise) const {
  return condition("aten.where.self",
                   {value_, otherwise.is<Value*>() ? otherwise : Arg(scalar(otherwise).value_)});
}

Var Var::times_optional(const Var& factor) const {
  return factor.is_present() ? *this * factor : *this;
}
Var Var::plus_optional(const Var& term) const { return term.is_present() ? *this + term : *this; }

Var equals(const Var& a, const Arg& b) {
  return a(b.is<Value*>() ? "aten.eq.Tensor" : "aten.eq.Scalar", {b});
}

Var differs(const Var& a, const Arg& b) {
  return a(b.is<Value*>() ? "aten.ne.Tensor" : "aten.ne.Scalar", {b});
}

std::vector<int> dim_range(int begin, int end) {
  std::vector<int> dims(std::max(end - begin, 0));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

}  // namespace graphopt::ops
