#include "readers/known_numbers.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>

#include "graphopt/error.h"
#include "ops/torch_ops.h"

namespace graphopt::readers {
namespace {

// The function that an op computes; "" for its first operand itself.
std::optional<std::string_view> function_of(const Call& call) {
  static const std::map<std::string_view, std::string_view> functions = {
      {"add", "add"},
      {"sub", "sub"},
      {"mul", "mul"},
      {"div", "truediv"},
      {"floor_divide", "floordiv"},
      {"remainder", "mod"},
      {"neg", "neg"},
      {"abs", "abs"},
      {"pow", "pow"},
      {"sqrt", "sqrt"},
      {"floor", "floor"},
      {"ceil", "ceil"},
      {"trunc", "trunc"},
      {"minimum", "min"},
      {"maximum", "max"},
      {"clamp_min", "max"},
      {"clamp_max", "min"},
      {"eq", "eq"},
      {"ne", "ne"},
      {"lt", "lt"},
      {"le", "le"},
      {"gt", "gt"},
      {"ge", "ge"},
      {"logical_not", "not"},
      {"rsub", "sub"},
      {"reciprocal", "truediv"},
      {"_to_copy", ""},
      {"clone", ""},
      {"lift_fresh_copy", ""},
      {"scalar_tensor", ""}};
  std::string_view name = call.op().name();
  if (!name.starts_with("aten.") || (call.has("alpha") && !call.arg("alpha").is_number(1)))
    return std::nullopt;
  name = name.substr(5, name.rfind('.') - 5);
  if (name.ends_with('_')) name.remove_suffix(1);
  return functions.contains(name) ? std::optional(functions.at(name)) : std::nullopt;
}

std::optional<Number> rounded_quotient(const std::string& mode, const Number& a, const Number& b) {
  const auto* x = std::get_if<Sym>(&a);
  const auto* y = std::get_if<Sym>(&b);
  if (x != nullptr && y != nullptr && (mode == "floor" || always(less_equal(0, *x) && less(0, *y))))
    return floordiv(*x, *y);
  const auto quotient = compute("truediv", {a, b});
  return quotient ? compute(mode, {*quotient}) : std::nullopt;
}

std::optional<Number> converted(const Number& number, DType dtype) {
  if (dtype == DType::Bool) return compute("bool", {number});
  if (dtype == DType::I64) return compute("int", {number});
  if (dtype != DType::F32 && dtype != DType::F64) return std::nullopt;
  auto real = compute("float", {number});
  if (!real || dtype == DType::F64 || !std::get<Real>(*real).is_constant()) return real;
  return Real(static_cast<float>(std::get<Real>(*real).example()));
}

template <class T>
T load(const std::string& bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

std::optional<Number> first_element(DType dtype, const std::string& bytes) {
  if (dtype == DType::Bool) return constant_truth(bytes.front() != 0);
  if (dtype == DType::I32) return Sym(load<int32_t>(bytes));
  if (dtype == DType::I64) return Sym(load<int64_t>(bytes));
  if (dtype == DType::F32) return Real(load<float>(bytes));
  return dtype == DType::F64 ? std::optional<Number>(Real(load<double>(bytes))) : std::nullopt;
}

}  // namespace

std::optional<Number> KnownNumbers::of(const Arg& arg) const {
  if (!arg.is<Value*>()) return to_number(arg);
  const auto found = numbers_.find(arg.as<Value*>()->base());
  const bool is_known = found != numbers_.end() && arg.as<Value*>()->type().rank() == 0;
  return is_known ? std::optional(found->second) : std::nullopt;
}

std::optional<Number> KnownNumbers::result_of(const Call& call, DType dtype) const {
  const auto function = function_of(call);
  if (!function) return std::nullopt;
  std::vector<Number> operands;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = call.op().schema.parameters[i];
    if ((parameter.type != "Tensor" && parameter.type != "Scalar") || parameter.name == "alpha")
      continue;
    const auto operand = of(call.args()[i]);
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  const std::string& name = call.op().name();
  if (name.starts_with("aten.reciprocal")) operands.insert(operands.begin(), Sym(1));
  if (name.starts_with("aten.rsub")) std::swap(operands.front(), operands.back());
  const bool divides = *function == "floordiv" || *function == "mod" || call.has("rounding_mode");
  if (divides && to_arg(operands[1]).value_or(Arg(0)).to_real().example() == 0) return std::nullopt;
  const std::optional<Number> result =
      call.has("rounding_mode")
          ? rounded_quotient(call.arg("rounding_mode").as<std::string>(), operands[0], operands[1])
      : function->empty() ? operands[0]
                          : compute(*function, operands);
  return result ? converted(*result, dtype) : std::nullopt;
}

std::optional<std::string> KnownNumbers::storage_of(const Graph& graph, Value* value,
                                                    int& budget) const {
  if (written_.contains(value->base()) || !is_dense(value->type()) || --budget < 0)
    return std::nullopt;
  if (value->kind() == Value::Kind::Constant) return *graph.constants()[value->index()].bytes;
  const Node* node = value->producer();
  if (node == nullptr || !node->is_pure() ||
      !std::ranges::all_of(node->result_types(),
                           [](const auto& type) { return !type || is_dense(*type); }))
    return std::nullopt;
  std::deque<std::string> storages;
  std::vector<const std::string*> operands;
  for (Value* operand : node->operands()) {
    std::optional<std::string> storage = storage_of(graph, operand, budget);
    if (!storage) return std::nullopt;
    operands.push_back(&storages.emplace_back(*std::move(storage)));
  }
  return ops::run_in_torch(*node, operands).at(value->index());
}

std::optional<Number> KnownNumbers::evaluate(const Graph& graph, Value* value) const try {
  int budget = 1000;  // of nodes
  const std::optional<std::string> storage = storage_of(graph, value, budget);
  return storage ? first_element(value->type().dtype, *storage) : std::nullopt;
} catch (const UnsupportedError&) {
  return std::nullopt;
}

void KnownNumbers::note_write(const Value* base, const std::optional<Number>& number) {
  written_.insert(base);
  numbers_.erase(base);
  if (number && base->type().rank() == 0) set(base, *number);
}

void KnownNumbers::note_constant(const Constant& constant) {
  const auto& [value, bytes] = constant;
  if (value->type().rank() != 0) return;
  if (const auto number = first_element(value->type().dtype, *bytes)) set(value, *number);
}

}  // namespace graphopt::readers
