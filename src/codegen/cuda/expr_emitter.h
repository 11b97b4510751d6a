// Expressions for one thread of a GPU. Sizes have the type Index, and the thread takes V
// neighbouring elements at once; both are parameters of the kernel's template.
#pragma once

#include <set>

#include "codegen/expr_writer.h"

namespace graphopt::cuda {

const char* register_type(DType dtype);
// As the prelude names it.
std::string combiner_name(Combiner combiner);

class ExprEmitter final : public ExprWriter {
 public:
  // The most that V can be.
  explicit ExprEmitter(int width) : ExprWriter("Index"), width_(width) {}

  // Between these, `lane` runs over the V elements from where `axis` is `first`.
  void open_lanes(int axis, const Sym& extent, const std::string& first);
  void close_lanes();

  void store(const Expr& target, const Code& value);
  void combine_atomically(const Expr& target, const Code& value, Combiner combiner);
  Code convert(const Code& value, DType dtype);

  // V must be 1 unless these buffers are aligned, and these numbers are 0.
  std::set<int> packed_buffers;
  Shape remainders;
  std::vector<std::string> messages;  // of the checks, by number

 private:
  struct Lanes {
    Sym axis;
    Sym first;
    size_t outer_depth;
    std::vector<std::string> stores;
  };

  [[nodiscard]] std::string type_name(DType dtype, bool varies) const override;
  Code emit_node(const ExprNode& node, const std::vector<Code>& operands) override;
  Code emit_condition(const Condition& condition);
  Code emit_load(const ExprNode& node);
  Code emit_bind(const ExprNode& node, const Code& value, const Code& size);
  void report_unless(const Code& holds, const ExprNode& check, const std::string& details);

  // When the access may be made; with no text, always.
  Code permission(const ExprNode& access);
  std::string address(const ExprNode& access);
  // The same access for the first lane, if one access can serve them all.
  std::optional<ExprNode> as_pack(const ExprNode& access);

  int width_;
  std::optional<Lanes> lanes_;
  std::map<int, Code> is_in_range_;  // by bound variable
};

}  // namespace graphopt::cuda
