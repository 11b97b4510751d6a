// Expressions on vectors of W lanes. A scope with a variable that varies also has `lanes`.
#pragma once

#include "codegen/expr_writer.h"

namespace graphopt::cpu {

class ExprEmitter final : public ExprWriter {
 public:
  ExprEmitter() : ExprWriter("i64") {}

  void store(const Expr& target, const Code& value);
  Code apply(Primitive primitive, std::vector<Code> operands, DType dtype);
  Code convert(const Code& value, DType dtype);
  Code as_vector(const Code& value);

 private:
  [[nodiscard]] std::string type_name(DType dtype, bool varies) const override;
  Code emit_node(const ExprNode& node, const std::vector<Code>& operands) override;
  Code emit_integer(const Sym& value);
  Code emit_condition(const Condition& condition);
  Code emit_load(const ExprNode& node);
  Code emit_bind(const ExprNode& node, const Code& value, const Code& size);
  Code emit_random(const ExprNode& node);
  void fail_where(const Code& is_wrong, const Condition& guard,
                  const std::function<std::string(const Code&)>& fault);

  // How far `value` moves from lane to lane, if that is the same for all.
  [[nodiscard]] std::optional<Sym> lane_step(const Sym& value) const override;
};

}  // namespace graphopt::cpu
