#include "codegen/cuda/expr_emitter.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "codegen/cuda/indices.h"
#include "support/format.h"

namespace graphopt::cuda {
namespace {

using Kind = ExprNode::Kind;

constexpr int kFirstLaneVariable = kPartVariable - 1;

Code both(const Code& a, const Code& b) {
  if (a.text.empty()) return b;
  return {a.text + " && " + b.text, DType::Bool, std::max(a.depth, b.depth)};
}

std::string only_if(const Code& condition, const std::string& statement) {
  return condition.text.empty() ? statement : fmt::format("if ({}) {}", condition.text, statement);
}

}  // namespace

const char* register_type(DType dtype) {
  return dtype == DType::Bool ? "bool" : memory_type(compute_dtype(dtype));
}

std::string combiner_name(Combiner combiner) {
  return std::string("Combiner::") +
         std::array{"Sum", "Product", "Max", "Min"}.at(static_cast<size_t>(combiner));
}

std::string ExprEmitter::type_name(DType dtype, bool /*varies*/) const {
  return register_type(dtype);
}

void ExprEmitter::open_lanes(int axis, const Sym& extent, const std::string& first) {
  lanes_ = {Sym::variable(axis, extent), Sym::variable(kFirstLaneVariable, extent), depth()};
  remainders.push_back(mod(extent, width_));
  define_variable(kFirstLaneVariable, first);
  open_scope();
  statement(fmt::format("const Index i{} = {} + lane;", axis, first));
  define_variable(axis, fmt::format("i{}", axis));
}

void ExprEmitter::close_lanes() {
  const std::string body = indented(close_scope());
  statement(fmt::format("#pragma unroll\nfor (int lane = 0; lane < V; ++lane) {{\n{}}}", body));
  for (const std::string& line : lanes_.value().stores) statement(line);
  lanes_.reset();
}

Code ExprEmitter::emit_node(const ExprNode& node, const std::vector<Code>& operands) {
  switch (node.kind) {
    case Kind::Integer:
      if (!node.index.is_constant())
        return define(DType::I64, dependence(node.index).depth, false, index(node.index));
      return {fmt::format("{}({})", register_type(node.dtype),
                          marked_element(node.index.constant_term())),
              node.dtype};
    case Kind::Real:
      if (node.real.is_constant() && !std::isfinite(node.real.example())) {
        const double value = node.real.example();
        return {fmt::format("{}({}{})", register_type(node.dtype), value < 0 ? "-" : "",
                            std::isnan(value) ? "NAN" : "INFINITY"),
                node.dtype};
      }
      return emit_real(node);
    case Kind::Holds:
      return emit_condition(node.guard);
    case Kind::Load:
      return emit_load(node);
    case Kind::Bind:
      return emit_bind(node, operands[0], operands[1]);
    case Kind::Require:
      report_unless(operands[1], node, "");
      return operands[0];
    case Kind::Random:
      // The stream is an argument, so that every dropout layer shares one kernel.
      return define(DType::F32, dependence(node.index).depth, false,
                    fmt::format("uniform({}, {}, {})", define_as("u64", 0, "seed_of(call.context)"),
                                integer_argument(node.id), index(node.index)));
    case Kind::Cast:
      return convert(operands[0], node.dtype);
    case Kind::Apply:
      break;
  }
  std::vector<std::string> texts;
  std::ranges::transform(operands, std::back_inserter(texts), &Code::text);
  return define(node.dtype, std::ranges::max(operands, {}, &Code::depth).depth, false,
                fmt::format("{}({})", info(node.primitive).name, fmt::join(texts, ", ")));
}

Code ExprEmitter::emit_condition(const Condition& condition) {
  return define(DType::Bool, dependence(condition).depth, false, text(condition));
}

Code ExprEmitter::convert(const Code& value, DType dtype) {
  if (value.dtype == dtype || (is_narrow(value.dtype) && dtype == DType::F32))
    return {value.text, dtype, value.depth};
  if (dtype == DType::Bool) return define(dtype, value.depth, false, value.text + " != 0");
  return define(dtype, value.depth, false,
                unpacked(dtype, packed(dtype, fmt::format("convert<{}>({})", register_type(dtype),
                                                          value.text))));
}

Code ExprEmitter::permission(const ExprNode& access) {
  Code all = is_true(access.guard) ? Code() : emit_condition(access.guard);
  for (const Expr& bind : access.operands) all = both(all, is_in_range_.at(bind->id));
  return all;
}

std::string ExprEmitter::address(const ExprNode& access) {
  const std::string base = pointer(access.id, access.dtype);
  return fmt::format("{} + ({})", base, index(access.index));
}

std::optional<ExprNode> ExprEmitter::as_pack(const ExprNode& access) {
  if (width_ == 1 || !lanes_) return std::nullopt;
  const Atom& axis = *lanes_->axis.atom();
  const bool has_own_index = std::ranges::any_of(access.operands, [&](const Expr& bind) {
    return is_in_range_.at(bind->id).depth > lanes_->outer_depth;
  });
  if (has_own_index || !can_pack(access, axis, width_, remainders)) return std::nullopt;
  const Sym::Substitution at_first = [&](const Atom& atom) {
    return atom == axis ? std::optional(lanes_->first) : std::nullopt;
  };
  ExprNode first = access;
  first.index = access.index.substitute(at_first);
  first.guard = access.guard.substitute(at_first);
  packed_buffers.insert(access.id);
  return first;
}

Code ExprEmitter::emit_load(const ExprNode& node) {
  if (const Code* known = forwarded(node.id)) return *known;
  const std::optional<ExprNode> pack = as_pack(node);
  const ExprNode& access = pack ? *pack : node;
  const Code allowed = permission(access);
  const std::string type =
      fmt::format(fmt::runtime(pack ? "Pack<{}, V>" : "{}"), memory_type(node.dtype));
  std::string value = fmt::format("{}({})", pack ? "load<V>" : "*", address(access));
  if (!allowed.text.empty()) value = fmt::format("{} ? {} : {}{{}}", allowed.text, value, type);
  if (pack) {
    return define(node.dtype, depth(), false,
                  unpacked(node.dtype, define_as(type, lanes_->outer_depth, value) + ".at[lane]"));
  }
  return define(node.dtype,
                load_depth(node.id, std::max(dependence(node.index).depth, allowed.depth)), false,
                unpacked(node.dtype, value));
}

void ExprEmitter::report_unless(const Code& holds, const ExprNode& check,
                                const std::string& details) {
  const auto number = std::ranges::find(messages, check.message) - messages.begin();
  if (number == std::ssize(messages)) messages.push_back(check.message);
  const Code fails = both(is_true(check.guard) ? Code() : emit_condition(check.guard),
                          {"!" + holds.text, DType::Bool, holds.depth});
  add_once(fails.depth,
           only_if(fails, fmt::format("report(call.context, {}{});", number, details)));
}

Code ExprEmitter::emit_bind(const ExprNode& node, const Code& value, const Code& size) {
  const size_t level = std::max(value.depth, size.depth);
  const std::string index =
      node.wraps ? define_as("i64", level, fmt::format("wrap_index({}, {})", value.text, size.text))
                 : value.text;
  const Code& is_in_range = is_in_range_[node.id] =
      define(DType::Bool, level, false, fmt::format("is_inside({}, {})", index, size.text));
  report_unless(is_in_range, node, fmt::format(", true, {}, {}", value.text, size.text));
  variables_[node.id] = {
      define_as("Index", level, fmt::format("{} ? {} : 0", is_in_range.text, index)), DType::I64,
      level};
  return {index, DType::I64, level};
}

void ExprEmitter::store(const Expr& target, const Code& value) {
  for (const Expr& bind : target->operands) emit(bind);
  const std::string element = packed(target->dtype, value.text);
  if (const std::optional<ExprNode> pack = as_pack(*target.get())) {
    const std::string name = new_name('r');
    add_once(lanes_->outer_depth, fmt::format("Pack<{}, V> {};", memory_type(target->dtype), name));
    statement(fmt::format("{}.at[lane] = {};", name, element));
    const Code allowed = permission(*pack);
    lanes_->stores.push_back(only_if(allowed, fmt::format("store({}, {});", address(*pack), name)));
    return;
  }
  const Code allowed = permission(*target.get());
  statement(only_if(allowed, fmt::format("*({}) = {};", address(*target.get()), element)));
}

void ExprEmitter::combine_atomically(const Expr& target, const Code& value, Combiner combiner) {
  for (const Expr& bind : target->operands) emit(bind);
  const DType dtype = target->dtype;
  const std::string term = convert(value, compute_dtype(dtype)).text;
  const Code allowed = permission(*target.get());
  const std::string place = address(*target.get());
  if (combiner == Combiner::Sum && byte_size(dtype) >= 4)
    return statement(only_if(allowed, fmt::format("add_atomically({}, {});", place, term)));
  const std::string updated = packed(
      dtype,
      fmt::format("combine<{}>({}, {})", combiner_name(combiner), unpacked(dtype, "old"), term));
  statement(only_if(
      allowed,
      fmt::format("update_atomically<unsigned{}>({}, [&]({} old) {{ return {}; }});",
                  byte_size(dtype) == 8 ? " long long" : "", place, memory_type(dtype), updated)));
}

}  // namespace graphopt::cuda
