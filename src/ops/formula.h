// Ops that are no more than a formula of others, which then gives their types too.
#pragma once

#include "ops/registry.h"
#include "ops/var.h"

namespace graphopt::ops {

// A call's arguments, ready to compute with.
class Operands : public Call {
 public:
  Operands(Builder& builder, const Call& call) : Call(call), builder_(&builder) {}

  // As it is; absent for None.
  Var operator[](std::string_view name) const {
    return {*builder_, has(name) ? value(name) : nullptr};
  }
  [[nodiscard]] Var wide(std::string_view name) const {
    return Var::widened(*builder_, *this, name);
  }
  [[nodiscard]] Var call(std::string_view op, std::vector<Arg> args, Keywords keywords = {}) const {
    return {*builder_, builder_->call(op, std::move(args), std::move(keywords))};
  }
  [[nodiscard]] Var arange(const Sym& count) const { return call("aten.arange", {count}); }
  [[nodiscard]] Builder& builder() const { return *builder_; }

 private:
  Builder* builder_;
};

enum class Strides : uint8_t { Contiguous, OfFormula };

// The results are contiguous by default. A call on which the formula fails is left to libtorch,
// which knows whether it is valid.
Op formula(const std::function<Var(const Operands&)>& result);
Op formulas(const std::function<std::vector<Value*>(const Operands&)>& results,
            Strides strides = Strides::Contiguous);

}  // namespace graphopt::ops
