#include "codegen/expr_writer.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "codegen/cxx_text.h"
#include "support/format.h"

namespace graphopt {
namespace {

template <class T>
size_t position_in(std::vector<T>& list, const T& element) {
  const size_t position = std::ranges::find(list, element) - list.begin();
  if (position == list.size()) list.push_back(element);
  return position;
}

// g++ and nvcc make these much cheaper when they know the second operand.
bool gains_from_known_operand(Primitive primitive) {
  return primitive == Primitive::Divide ||
         (primitive >= Primitive::ShiftLeft && primitive <= Primitive::Pow);
}

}  // namespace

const char* memory_type(DType dtype) {
  constexpr std::array kNames = {"u8", "u8", "i8", "i16", "i32", "i64", "u16", "u16", "f32", "f64"};
  return is_float8(dtype) ? "u8" : kNames.at(static_cast<size_t>(dtype));
}

std::string unpacked(DType dtype, const std::string& text) {
  return dtype == DType::Bool || is_narrow(dtype) ? fmt::format("from_{}({})", dtype, text) : text;
}

std::string packed(DType dtype, const std::string& text) {
  return dtype == DType::Bool || is_narrow(dtype) ? fmt::format("to_{}({})", dtype, text) : text;
}

std::string indented(const std::string& text) {
  std::string result;
  for (const auto line : std::views::split(text, '\n')) {
    if (!line.empty()) result += fmt::format("  {}\n", std::string_view(line.begin(), line.end()));
  }
  return result;
}

std::string ExprWriter::close_scope() {
  std::string text = std::move(scopes_.back().text);
  scopes_.pop_back();
  return text;
}

KernelSource ExprWriter::finish(Shape settings) {
  return {indented(close_scope()), arguments_, std::move(settings), index_type_};
}

void ExprWriter::define_variable(int id, std::string name, bool varies) {
  variables_[id] = {std::move(name), DType::I64, depth(), varies};
}

std::string ExprWriter::define_as(const std::string& type, size_t depth, const std::string& text) {
  Scope& scope = scopes_[depth];
  std::string& name = scope.definitions[type + text];
  if (name.empty()) {
    name = new_name('t');
    scope.text += fmt::format("const {} {} = {};\n", type, name, text);
  }
  return name;
}

Code ExprWriter::define(DType dtype, size_t depth, bool varies, const std::string& text) {
  return {define_as(type_name(dtype, varies), depth, text), dtype, depth, varies};
}

void ExprWriter::add_once(size_t depth, const std::string& line) {
  Scope& scope = scopes_[depth];
  if (scope.definitions.emplace(line, "").second) scope.text += line + "\n";
}

std::string ExprWriter::pointer(int buffer, DType dtype) {
  std::string& name = pointers_[buffer];
  if (name.empty()) {
    const size_t position = position_in(arguments_.buffers, buffer);
    name = fmt::format("p{}", position);
    scopes_[0].text += fmt::format("{0}* const {1} = static_cast<{0}*>(call.data[{2}]);\n",
                                   memory_type(dtype), name, position);
  }
  return name;
}

Code ExprWriter::emit_real(const ExprNode& node) {
  if (node.real.is_constant()) {
    return {fmt::format("{}({})", type_name(node.dtype, false), marked_real(node.real.example())),
            node.dtype};
  }
  return define(node.dtype, 0, false,
                fmt::format("call.reals[{}]", position_in(arguments_.reals, node.real)));
}

std::string ExprWriter::integer_argument(const Sym& value) {
  return define_as(index_type_, 0,
                   fmt::format("call.integers[{}]", position_in(arguments_.integers, value)));
}

const Code* ExprWriter::forwarded(int buffer) const {
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.forwarded.find(buffer); found != scope.forwarded.end())
      return &found->second;
  }
  return nullptr;
}

size_t ExprWriter::load_depth(int buffer, size_t address_depth) const {
  return std::ranges::count(changing_, buffer) > 0 ? depth() : address_depth;
}

std::string ExprWriter::spell(const Sym& value, bool per_lane, bool with_offset) {
  if (value.is_constant()) return marked_index(value.constant_term());
  std::vector<std::string> terms;
  std::vector<Term> fixed;  // in the symbols alone, and so one argument
  for (const Term& term : value.terms()) {
    if (std::ranges::none_of(term.factors,
                             [](const AtomRef& atom) { return has_variables(Sym(atom)); })) {
      fixed.push_back(term);
      continue;
    }
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(specialized(marked_index(term.coefficient)));
    for (const AtomRef& atom : term.factors) factors.push_back(spell(atom, per_lane, with_offset));
    terms.push_back(fmt::format("{}", fmt::join(factors, " * ")));
  }
  if (!fixed.empty()) terms.push_back(integer_argument(Sym(0, std::move(fixed))));
  const int64_t offset = value.constant_term();
  return fmt::format("{}{}", fmt::join(terms, " + "),
                     with_offset || offset != 0 ? marked_addend(offset) : "");
}

std::string ExprWriter::spell(const AtomRef& atom, bool per_lane, bool with_offset) {
  if (!has_variables(Sym(atom))) return integer_argument(Sym(atom));
  if (atom->kind == Atom::Kind::Variable) {
    const Code& variable = variables_.at(atom->id);
    if (!variable.varies || !per_lane) return variable.text;
    return atom->id >= kFirstBoundVariable ? variable.text + "[lane]"
                                           : fmt::format("({} + lane)", variable.text);
  }
  invariant(atom->kind <= Atom::Kind::Max, "that no real number depends on a loop variable");
  const std::string left = spell(atom->lhs, per_lane, with_offset);
  if (atom->kind != Atom::Kind::FloorDiv) {
    return fmt::format("{}({}, {})", atom->kind == Atom::Kind::Min ? "lesser" : "greater", left,
                       spell(atom->rhs, per_lane, with_offset));
  }
  const bool is_unsigned = always(less_equal(0, atom->lhs) && less(0, atom->rhs));
  return fmt::format("{}({}, {})", is_unsigned ? "quotient" : "floor_quotient", left,
                     specialized(spell(atom->rhs, per_lane, false)));
}

std::string ExprWriter::text(const Condition& condition, bool per_lane) {
  return cxx(condition, [&](const Sym& side) { return index(side, per_lane); });
}

Code ExprWriter::emit_draw(const ExprNode& node, const Code& key) {
  const char* function = info(node.primitive).name;
  const Dependence position = dependence(node.index);
  const bool varies = position.varies || key.varies;
  std::string value = fmt::format("{}({}{}, {})", function, key.text, key.varies ? "[lane]" : "",
                                  index(node.index, varies));
  if (const auto step = lane_step(node.index); position.varies && !key.varies && step) {
    value = fmt::format("{}<W>({}, {}, {})", function, key.text, index(node.index), size(*step));
  } else if (varies) {
    value = fmt::format("gather<f32, W>(lanes, [&](int lane) {{ return {}; }})", value);
  }
  return define(DType::F32, std::max(position.depth, key.depth), varies, value);
}

Code ExprWriter::emit(const Expr& expr) {
  std::unordered_map<const ExprNode*, Code> done;
  for_each_node(expr, [&](const ExprNode& node) {
    std::vector<Code> operands;
    for (const Expr& operand : node.operands) operands.push_back(done.at(operand.get()));
    if (node.kind == ExprNode::Kind::Apply && gains_from_known_operand(node.primitive))
      operands[1].text = specialized(operands[1].text);
    done.emplace(&node, is_draw(node) ? emit_draw(node, operands[0]) : emit_node(node, operands));
  });
  return done.at(expr.get());
}

}  // namespace graphopt
