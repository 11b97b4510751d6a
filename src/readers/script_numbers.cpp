#include "readers/script_numbers.h"

#include <algorithm>
#include <map>

#include "support/format.h"

namespace graphopt::readers {
namespace {

using c10::IValue;
using torch::jit::Stack;

bool is_symbolic(const IValue& value) {
  if (value.isList()) return std::ranges::any_of(value.toListRef(), is_symbolic);
  return value.isSymInt() || value.isSymFloat() || value.isSymBool();
}

IValue list_of(c10::SymIntArrayRef values) {
  c10::impl::GenericList list(c10::IntType::get());
  for (const c10::SymInt& value : values) list.push_back(IValue(value));
  return list;
}

std::optional<IValue> about_tensor(Recorder& recorder, const Interception& interception,
                                   std::string_view kind, const Stack& stack) {
  static const std::map<std::string_view, std::string_view> conversions = {
      {"aten::Int", "int"},         {"aten::IntImplicit", "int"},
      {"aten::Float", "float"},     {"aten::FloatImplicit", "float"},
      {"aten::Bool", "bool"},       {"aten::is_nonzero", "bool"},
      {"aten::ScalarImplicit", ""}, {"aten::item", ""}};
  const at::Tensor& tensor = stack[0].toTensor();
  if (kind == "aten::size" || kind == "prim::shape")
    return stack.size() == 1 ? list_of(tensor.sym_sizes()) : tensor.sym_size(stack[1].toInt());
  if (kind == "aten::stride")
    return stack.size() == 1 ? list_of(tensor.sym_strides()) : tensor.sym_stride(stack[1].toInt());
  if (kind == "aten::numel") return tensor.sym_numel();
  if (kind == "aten::len") return tensor.sym_size(0);
  if (kind == "prim::data") return tensor;
  if (!conversions.contains(kind)) return std::nullopt;
  const Number number = recorder.number_in(interception.to_value(tensor));
  const std::string_view conversion = conversions.at(kind);
  const std::optional<Number> result = conversion.empty() ? number : compute(conversion, {number});
  if (!result) fail<UnsupportedError>("{} needs fixed sizes\n  help: fix them with --shape", kind);
  return stand_in(recorder, *result);
}

std::optional<std::vector<Number>> numbers_in(c10::ArrayRef<IValue> values) {
  std::vector<Number> numbers;
  for (const IValue& value : values) {
    const auto number = number_behind(value);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

std::optional<Number> of_lists(std::string_view kind, const Stack& stack) {
  const auto first = numbers_in(stack[0].toListRef());
  if (!first) return std::nullopt;
  if (stack.size() == 1 && (kind == "prim::min" || kind == "prim::max"))
    return compute(kind.substr(6), *first);
  if ((kind != "aten::eq" && kind != "aten::ne") || !stack.back().isList()) return std::nullopt;
  const auto second = numbers_in(stack[1].toListRef());
  std::optional<Number> same = constant_truth(second && second->size() == first->size());
  for (size_t i = 0; second && i < std::min(first->size(), second->size()) && same; ++i) {
    const auto pair = compute("eq", {(*first)[i], (*second)[i]});
    same = pair ? compute("and", {*same, *pair}) : std::nullopt;
  }
  return same && kind == "aten::ne" ? compute("not", {*same}) : same;
}

std::optional<Number> of_numbers(std::string_view kind, const std::vector<Number>& operands) {
  static const std::map<std::string_view, std::string_view> renamed = {
      {"div", "truediv"}, {"remainder", "mod"}, {"Int", "int"},   {"Float", "float"},
      {"Bool", "bool"},   {"__and__", "and"},   {"__or__", "or"}, {"__not__", "not"}};
  const std::string_view name = kind.substr(kind.rfind(':') + 1);
  if (name == "__range_length" && std::get<Sym>(operands[2]).is_constant()) {
    const Sym distance = std::get<Sym>(operands[1]) - std::get<Sym>(operands[0]);
    return max(ceildiv(distance, std::get<Sym>(operands[2])), 0);
  }
  if (name == "__derive_index")
    return std::get<Sym>(operands[1]) + std::get<Sym>(operands[0]) * std::get<Sym>(operands[2]);
  const auto result = compute(renamed.contains(name) ? renamed.at(name) : name, operands);
  // In TorchScript these give a float even for integers.
  return result && (name == "pow" || name == "round") ? compute("float", {*result}) : result;
}

Value* stacked(Recorder& recorder, const IValue& value, DType dtype) {
  if (!value.isList()) {
    return recorder.tensor("aten._to_copy", {recorder.tensor_of(number_behind(value).value())},
                           {{"dtype", dtype}});
  }
  Arg::List rows;
  for (const IValue& item : value.toListRef()) rows.emplace_back(stacked(recorder, item, dtype));
  return recorder.tensor("aten.stack", {rows});
}

}  // namespace

bool compute_in_script(Recorder& recorder, const Interception& interception, std::string_view kind,
                       Stack& stack) {
  if (stack.empty()) return false;
  std::optional<IValue> result;
  if (stack[0].isTensor()) {
    result = about_tensor(recorder, interception, kind, stack);
  } else if (kind == "prim::NumToTensor" && number_behind(stack[0])) {
    result = stand_in(recorder, recorder.tensor_of(number_behind(stack[0]).value()));
  } else if (std::ranges::any_of(stack, is_symbolic)) {
    const auto operands = numbers_in(stack);
    const std::optional<Number> number = operands            ? of_numbers(kind, *operands)
                                         : stack[0].isList() ? of_lists(kind, stack)
                                                             : std::nullopt;
    if (number) result = stand_in(recorder, *number);
  }
  if (result) stack = {*result};
  return result.has_value();
}

void make_tensor_in_script(Recorder& recorder, const Interception& interception, Stack& stack,
                           const std::function<void()>& run) {
  const IValue data = stack[0];
  stack[0] = with_plain_number(data);
  run();
  const at::Tensor made = stack.back().toTensor();
  stack = {stand_in(recorder, is_symbolic(data)
                                  ? stacked(recorder, data, from_torch(made.scalar_type()))
                                  : interception.to_value(made))};
}

IValue with_plain_number(const IValue& value) {
  if (!is_symbolic(value)) return value;
  if (!value.isList())
    return value.isSymInt() ? IValue(0) : value.isSymFloat() ? IValue(0.0) : IValue(false);
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(with_plain_number(item));
  return list;
}

}  // namespace graphopt::readers
