#include "codegen/cpu/expr_emitter.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "support/encoding.h"
#include "support/format.h"

namespace graphopt::cpu {
namespace {

using Kind = ExprNode::Kind;

const char* register_type(DType dtype) {
  return dtype == DType::Bool ? "i32" : memory_type(compute_dtype(dtype));
}

}  // namespace

std::string ExprEmitter::type_name(DType dtype, bool varies) const {
  return varies ? fmt::format("Vec<{}, W>", register_type(dtype)) : register_type(dtype);
}

Code ExprEmitter::as_vector(const Code& value) {
  return value.varies
             ? value
             : define(value.dtype, value.depth, true, fmt::format("splat<W>({})", value.text));
}

std::optional<Sym> ExprEmitter::lane_step(const Sym& value) const {
  for (const Term& term : value.terms()) {
    for (const AtomRef& atom : term.factors) {
      if (atom->kind != Atom::Kind::Variable || atom->id >= kFirstBoundVariable ||
          !variables_.at(atom->id).varies)
        continue;
      const auto linear = as_linear(value, *atom);
      if (!linear || dependence(linear->slope).varies || dependence(linear->rest).varies)
        return std::nullopt;
      return linear->slope;
    }
  }
  return dependence(value).varies ? std::nullopt : std::optional<Sym>(0);
}

Code ExprEmitter::emit_node(const ExprNode& node, const std::vector<Code>& operands) {
  switch (node.kind) {
    case Kind::Integer:
      if (!node.index.is_constant()) return emit_integer(node.index);
      return {fmt::format("{}({})", register_type(node.dtype),
                          marked_element(node.index.constant_term())),
              node.dtype};
    case Kind::Real:
      return emit_real(node);
    case Kind::Holds:
      return emit_condition(node.guard);
    case Kind::Load:
      return emit_load(node);
    case Kind::Bind:
      return emit_bind(node, operands[0], operands[1]);
    case Kind::Require:
      fail_where(apply(Primitive::Not, {operands[1]}, DType::Bool), node.guard,
                 [&](const Code&) { return fmt::format("fail(fault, {})", quote(node.message)); });
      return operands[0];
    case Kind::Random:
      return emit_random(node);
    case Kind::Cast:
      return convert(operands[0], node.dtype);
    case Kind::Apply:
      break;
  }
  return apply(node.primitive, operands, node.dtype);
}

Code ExprEmitter::emit_integer(const Sym& value) {
  const auto [depth, varies] = dependence(value);
  if (!varies) return define(DType::I64, depth, false, index(value));
  if (const auto step = lane_step(value)) {
    return define(DType::I64, depth, true,
                  fmt::format("iota<i64, W>() * i64({}) + i64({})", size(*step), index(value)));
  }
  return define(
      DType::I64, depth, true,
      fmt::format("gather<i64, W>(lanes, [&](int lane) {{ return {}; }})", index(value, true)));
}

Code ExprEmitter::emit_condition(const Condition& condition) {
  const auto [depth, varies] = dependence(condition);
  if (!varies) return define(DType::Bool, depth, false, fmt::format("mask({})", text(condition)));
  if (!condition.parts.empty()) {
    const Primitive join = condition.kind == Condition::Kind::And ? Primitive::And : Primitive::Or;
    Code all = emit_condition(condition.parts[0]);
    for (const Condition& part : condition.parts | std::views::drop(1))
      all = apply(join, {all, emit_condition(part)}, DType::Bool);
    return all;
  }
  // Comparing lane numbers with a clamped distance needs no 64-bit lanes.
  const Sym difference = condition.lhs - condition.rhs;
  if (const auto step = lane_step(difference); step == 1 || step == -1) {
    constexpr std::array kOperators = {"==", "!=", "<", "<="};
    return define(DType::Bool, depth, true,
                  fmt::format("mask({}iota<i32, W>() {} lane_distance({}))", step == 1 ? "" : "-",
                              kOperators[static_cast<size_t>(condition.kind)], index(-difference)));
  }
  return define(DType::Bool, depth, true,
                fmt::format("gather<i32, W>(lanes, [&](int lane) {{ return mask({}); }})",
                            text(condition, true)));
}

Code ExprEmitter::emit_load(const ExprNode& node) {
  if (const Code* known = forwarded(node.id)) return *known;
  const Dependence address = dependence(node.index);
  const Dependence guard = dependence(node.guard);
  const bool varies = address.varies || guard.varies;
  const std::string base = pointer(node.id, node.dtype);
  const char* type = memory_type(node.dtype);
  const bool is_contiguous = varies && !guard.varies && lane_step(node.index) == 1;
  const bool per_lane = varies && !is_contiguous;

  std::string value = is_contiguous
                          ? fmt::format("load<W>({} + ({}), lanes)", base, index(node.index))
                          : fmt::format("{}[{}]", base, index(node.index, per_lane));
  if (!is_true(node.guard)) {
    value = fmt::format("{} ? {} : Vec<{}, {}>{{}}", text(node.guard, per_lane), value, type,
                        is_contiguous ? "W" : "1");
  }
  if (per_lane)
    value = fmt::format("gather<{}, W>(lanes, [&](int lane) {{ return {}; }})", type, value);
  return define(node.dtype, load_depth(node.id, std::max(address.depth, guard.depth)), varies,
                unpacked(node.dtype, value));
}

void ExprEmitter::fail_where(const Code& is_wrong, const Condition& guard,
                             const std::function<std::string(const Code&)>& fault) {
  const Code fails = is_true(guard)
                         ? is_wrong
                         : apply(Primitive::And, {is_wrong, emit_condition(guard)}, DType::Bool);
  add_once(fails.depth,
           fmt::format("if ({}) return {};",
                       fails.varies ? fmt::format("any({}, lanes)", fails.text) : fails.text,
                       fault(fails)));
}

Code ExprEmitter::emit_bind(const ExprNode& node, const Code& value, const Code& size) {
  Code index = node.wraps ? define(DType::I64, value.depth, value.varies,
                                   fmt::format("wrap_index({}, {})", value.text, size.text))
                          : value;
  const Code is_outside = define(DType::Bool, index.depth, index.varies,
                                 fmt::format("is_outside({}, {})", index.text, size.text));
  fail_where(is_outside, node.guard, [&](const Code& fails) {
    const std::string culprit =
        value.varies ? fmt::format("first_where({}, {})", fails.text, value.text) : value.text;
    // What is loaded through the index must not be hoisted above its check.
    index.depth = std::max(index.depth, fails.depth);
    return fmt::format("fail_index(fault, {}, {}, {})", quote(node.message), culprit, size.text);
  });
  return variables_[node.id] = index;
}

// The stream is an argument, so that every dropout layer shares one kernel.
Code ExprEmitter::emit_random(const ExprNode& node) {
  const std::string stream = integer_argument(node.id);
  const auto [depth, varies] = dependence(node.index);
  std::string value =
      fmt::format("uniform<1>(call.seed, {}, {}, 0)", stream, index(node.index, true));
  if (const auto step = lane_step(node.index); varies && step) {
    value =
        fmt::format("uniform<W>(call.seed, {}, {}, {})", stream, index(node.index), size(*step));
  } else if (varies) {
    value = fmt::format("gather<f32, W>(lanes, [&](int lane) {{ return {}; }})", value);
  }
  return define(DType::F32, depth, varies, value);
}

Code ExprEmitter::convert(const Code& value, DType dtype) {
  if (value.dtype == dtype || (is_narrow(value.dtype) && dtype == DType::F32))
    return {value.text, dtype, value.depth, value.varies};
  if (dtype == DType::Bool) {
    return define(dtype, value.depth, value.varies,
                  fmt::format("mask({} != {}(0))", value.text, register_type(value.dtype)));
  }
  std::string text = fmt::format("convert<{}>({}{})", register_type(dtype), value.text,
                                 value.dtype == DType::Bool ? " & 1" : "");
  if (is_narrow(dtype)) text = fmt::format("round_to_{}({})", dtype, text);
  return define(dtype, value.depth, value.varies, text);
}

Code ExprEmitter::apply(Primitive primitive, std::vector<Code> operands, DType dtype) {
  constexpr std::array kOperators = {
      "{} + {}",        "{} - {}",       "{} * {}",       "{} / {}", "{} & {}",
      "{} | {}",        "{} ^ {}",       "-{}",           "~{}",     "mask({} == {})",
      "mask({} != {})", "mask({} < {})", "mask({} <= {})"};
  const bool varies = std::ranges::any_of(operands, &Code::varies);
  size_t depth = 0;
  std::vector<std::string> texts;
  for (const Code& operand : operands) {
    // One condition for all lanes is a branch, which skips the work that it does not choose.
    const bool stays_scalar = primitive == Primitive::Select && texts.empty();
    texts.push_back(varies && !stays_scalar ? as_vector(operand).text : operand.text);
    depth = std::max(depth, operand.depth);
  }
  const auto index = static_cast<size_t>(primitive);
  return define(dtype, depth, varies,
                index < kOperators.size()
                    ? fmt::format(fmt::runtime(kOperators[index]), texts.front(), texts.back())
                    : fmt::format("{}({})", info(primitive).name, fmt::join(texts, ", ")));
}

void ExprEmitter::store(const Expr& target, const Code& value) {
  for (const Expr& bind : target->operands) emit(bind);
  const std::string base = pointer(target->id, target->dtype);
  if (!dependence(target->index).varies) {
    if (value.varies)
      fail<UnsupportedError>("several elements of a written tensor share one place in memory");
    return statement(
        fmt::format("{}[{}] = {};", base, index(target->index), packed(target->dtype, value.text)));
  }
  const std::string lanes = packed(target->dtype, as_vector(value).text);
  if (lane_step(target->index) == 1)
    return statement(
        fmt::format("store({} + ({}), {}, lanes);", base, index(target->index), lanes));
  statement(fmt::format("scatter({}, lanes, [&](int lane) {{ return {} + ({}); }});", lanes, base,
                        index(target->index, true)));
}

}  // namespace graphopt::cpu
