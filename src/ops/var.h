// A value with its builder, so that a decomposition reads like the formula that it is.
#pragma once

#include <string_view>
#include <vector>

#include "graphopt/builder.h"

namespace graphopt::ops {

class Var {
 public:
  // `value` may be null, for an optional tensor.
  Var(Builder& builder, Value* value) : builder_(&builder), value_(value) {}
  // The named argument in the dtype that arithmetic on it is done in, or in `dtype`.
  static Var widened(Builder& builder, const Call& call, std::string_view name,
                     std::optional<DType> dtype = std::nullopt);

  // NOLINTBEGIN(google-explicit-constructor)
  operator Value*() const { return value_; }
  operator Arg() const { return value_; }
  // NOLINTEND(google-explicit-constructor)
  [[nodiscard]] bool is_present() const { return value_ != nullptr; }
  [[nodiscard]] const TensorType& type() const { return value_->type(); }
  [[nodiscard]] DType dtype() const { return type().dtype; }
  [[nodiscard]] const Shape& sizes() const { return type().sizes; }

  // An op with this as its first argument.
  Var operator()(std::string_view op, std::vector<Arg> rest = {}, Keywords keywords = {}) const;
  // Another value, with this one's builder.
  [[nodiscard]] Var with(Value* other) const { return {*builder_, other}; }
  [[nodiscard]] Var to(DType dtype) const;
  [[nodiscard]] Var reshape(const Shape& sizes) const;
  // These keep the reduced dims, and with no dims reduce nothing.
  [[nodiscard]] Var sum(const std::vector<int>& dims) const;
  [[nodiscard]] Var mean(const std::vector<int>& dims) const;
  [[nodiscard]] Var amax(const std::vector<int>& dims) const;  // -infinity over no elements
  [[nodiscard]] Sym count(const std::vector<int>& dims) const;
  // 0, 1, 2... along `dim`, to broadcast against this.
  [[nodiscard]] Var positions(int dim) const;
  // A 0-dim tensor of this one's dtype.
  [[nodiscard]] Var scalar(const Arg& value) const;
  // This where `condition` holds, and `otherwise` elsewhere.
  [[nodiscard]] Var where(const Var& condition, const Arg& otherwise) const;

  // Multiplying by or adding an absent tensor does nothing.
  [[nodiscard]] Var times_optional(const Var& factor) const;
  [[nodiscard]] Var plus_optional(const Var& term) const;

 private:
  Builder* builder_;
  Value* value_;
};

inline Var operator+(const Var& a, const Arg& b) { return a("aten.add.Tensor", {b}); }
inline Var operator-(const Var& a, const Arg& b) { return a("aten.sub.Tensor", {b}); }
inline Var operator*(const Var& a, const Arg& b) { return a("aten.mul.Tensor", {b}); }
inline Var operator/(const Var& a, const Arg& b) { return a("aten.div.Tensor", {b}); }
// Without these, a Var and a number could also be a pointer and an offset.
inline Var operator+(const Var& a, double b) { return a + Arg(b); }
inline Var operator-(const Var& a, double b) { return a - Arg(b); }
inline Var operator-(const Var& a) { return a("aten.neg"); }
inline Var square(const Var& a) { return a * a; }
Var equals(const Var& a, const Arg& b);
Var differs(const Var& a, const Arg& b);

// Dims [begin, end).
std::vector<int> dim_range(int begin, int end);

}  // namespace graphopt::ops
