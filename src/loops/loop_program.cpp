#include "loops/loop_program.h"

#include <algorithm>
#include <array>
#include <limits>

namespace graphopt {

namespace {

void add(std::vector<int>& buffers, int buffer) {
  if (std::ranges::find(buffers, buffer) == buffers.end()) buffers.push_back(buffer);
}

}  // namespace

Expr identity(Combiner combiner, DType dtype) {
  if (combiner == Combiner::Sum) return constant(0, dtype);
  if (combiner == Combiner::Product) return constant(1, dtype);
  const bool lowest = combiner == Combiner::Max;
  if (is_float(dtype)) {
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    return constant(lowest ? -kInfinity : kInfinity, dtype);
  }
  if (dtype == DType::U8 || dtype == DType::Bool) return integer(lowest ? 0 : 255, dtype);
  const int64_t highest = std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(dtype));
  return integer(lowest ? -highest - 1 : highest, dtype);
}

Primitive primitive_of(Combiner combiner) {
  constexpr std::array kPrimitives = {Primitive::Add, Primitive::Multiply, Primitive::Max,
                                      Primitive::Min};
  return kPrimitives[static_cast<size_t>(combiner)];
}

void Computation::for_each_node(const std::function<void(const ExprNode&)>& visitor) const {
  graphopt::for_each_node(value, visitor);
  graphopt::for_each_node(target, visitor);
}

void Computation::reindex(Shape new_extents, const std::vector<Sym>& old_axes) {
  extents = std::move(new_extents);
  value = substitute_axes(value, old_axes);
  target = substitute_axes(target, old_axes);
}

Accesses accesses(const Computation& computation) {
  Accesses found{.writes = {computation.buffer()}};
  computation.for_each_node([&](const ExprNode& node) {
    const bool is_plain_store =
        &node == computation.target.get() && computation.kind != Computation::Kind::Scatter;
    if (node.kind == ExprNode::Kind::Load && !is_plain_store) add(found.reads, node.id);
  });
  return found;
}

Accesses accesses(const RoutineCall& call) {
  Accesses found;
  for (const int buffer : call.updates) add(found.writes, buffer);
  call.for_each_tensor([&](const Strided& tensor, bool is_written) {
    add(is_written ? found.writes : found.reads, tensor.buffer);
  });
  return found;
}

Accesses accesses(const Step& step) {
  return std::visit([](const auto& work) { return accesses(work); }, step.work);
}

bool is_check(const ExprNode& node) {
  const bool divides = node.kind == ExprNode::Kind::Apply && is_integer(node.dtype) &&
                       node.primitive >= Primitive::TruncDivide &&
                       node.primitive <= Primitive::Fmod;
  const bool may_divide_by_zero = divides && (node.operands[1]->kind != ExprNode::Kind::Integer ||
                                              !always(not_equal(node.operands[1]->index, 0)));
  return may_divide_by_zero || node.kind == ExprNode::Kind::Bind ||
         node.kind == ExprNode::Kind::Require;
}

bool can_fail(const Expr& expr) {
  bool checks = false;
  for_each_node(expr, [&](const ExprNode& node) { checks = checks || is_check(node); });
  return checks;
}

bool can_fail(const Step& step) {
  if (const auto* computation = std::get_if<Computation>(&step.work))
    return can_fail(computation->value) || can_fail(computation->target);
  return std::get<RoutineCall>(step.work).can_fail();
}

std::vector<Sym> axes(const Shape& extents) {
  std::vector<Sym> variables;
  variables.reserve(extents.size());
  for (const Sym& extent : extents) {
    variables.push_back(Sym::variable(static_cast<int>(variables.size()), extent));
  }
  return variables;
}

Sym linearize(std::span<const Sym> index, std::span<const Sym> sizes) {
  Sym position;
  for (size_t dim = 0; dim < index.size(); ++dim) position = position * sizes[dim] + index[dim];
  return position;
}

std::vector<Sym> delinearize(const Sym& position, const Shape& sizes) {
  // Each coordinate is a difference of quotients, and not a remainder, so that the quotients cancel
  // when the index is linearized again.
  const Shape strides = dense_strides(sizes, row_major(static_cast<int>(sizes.size())));
  std::vector<Sym> index;
  Sym outer;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    const Sym quotient = sizes[dim] == 1 ? outer : floordiv(position, strides[dim]);
    index.push_back(quotient - outer * sizes[dim]);
    outer = quotient;
  }
  return index;
}

}  // namespace graphopt
