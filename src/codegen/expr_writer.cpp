#include "codegen/expr_writer.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "support/format.h"

namespace graphopt {
namespace {

template <class T>
size_t position_in(std::vector<T>& list, const T& element) {
  const size_t position = std::ranges::find(list, element) - list.begin();
  if (position == list.size()) list.push_back(element);
  return position;
}

}  // namespace

const char* memory_type(DType dtype) {
  constexpr std::array kNames = {"u8", "u8", "i8", "i16", "i32", "i64", "u16", "u16", "f32", "f64"};
  return kNames.at(static_cast<size_t>(dtype));
}

std::string unpacked(DType dtype, const std::string& text) {
  return dtype == DType::Bool || is_half(dtype) ? fmt::format("from_{}({})", dtype, text) : text;
}

std::string packed(DType dtype, const std::string& text) {
  return dtype == DType::Bool || is_half(dtype) ? fmt::format("to_{}({})", dtype, text) : text;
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
    return {fmt::format("{}({})", type_name(node.dtype, false), cxx_double(node.real.example())),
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

AtomNamer ExprWriter::namer(bool per_lane) {
  return [this, per_lane](const Atom& atom) -> std::optional<std::string> {
    if (atom.kind != Atom::Kind::Variable && !has_variables(atom.lhs) && !has_variables(atom.rhs))
      return integer_argument(Sym(std::make_shared<Atom>(atom)));
    if (atom.kind != Atom::Kind::Variable) return std::nullopt;
    const Code& variable = variables_.at(atom.id);
    if (!variable.varies || !per_lane) return variable.text;
    return atom.id >= kFirstBoundVariable ? variable.text + "[lane]"
                                          : fmt::format("({} + lane)", variable.text);
  };
}

Code ExprWriter::emit_draw(const ExprNode& node, const Code& key) {
  const char* function = info(node.primitive).name;
  const Dependence position = dependence(node.index);
  const bool varies = position.varies || key.varies;
  std::string value = fmt::format("{}({}{}, {})", function, key.text, key.varies ? "[lane]" : "",
                                  cxx(node.index, namer(varies)));
  if (const auto step = lane_step(node.index); position.varies && !key.varies && step) {
    value = fmt::format("{}<W>({}, {}, {})", function, key.text, text(node.index), text(*step));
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
    done.emplace(&node, is_draw(node) ? emit_draw(node, operands[0]) : emit_node(node, operands));
  });
  return done.at(expr.get());
}

}  // namespace graphopt
