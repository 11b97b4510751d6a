#include "frontend/torch/script_numbers.h"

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

// A real tensor has the layout that the file gives it, but a stand-in's has to be checked.
std::optional<IValue> about_layout(Recorder& recorder, std::string_view kind, const Stack& stack) {
  const at::Tensor& tensor = stack[0].toTensor();
  Value* value = value_behind(tensor);
  if (kind == "aten::stride") {
    if (value != nullptr) recorder.layouts().require_strides(value, "stride()");
    return stack.size() == 1 ? list_of(tensor.sym_strides()) : tensor.sym_stride(stack[1].toInt());
  }
  if (kind == "aten::storage_offset") {
    if (value == nullptr) return tensor.storage_offset();
    const Value* base = value->base();
    if (base->kind() == Value::Kind::Input &&
        recorder.graph().inputs()[base->index()].role == Input::Role::Argument)
      fail<UnsupportedError>("the storage_offset() of an input is not known before the call");
    recorder.layouts().require_offset(value, "storage_offset()");
    return tensor.sym_storage_offset();
  }
  if (kind != "aten::is_contiguous") return std::nullopt;
  using Format = c10::MemoryFormat;
  const Format format = stack.size() > 1 ? stack[1].toMemoryFormat() : Format::Contiguous;
  if (value == nullptr) return tensor.is_contiguous(format);
  const int rank = value->type().rank();
  if (format == Format::Contiguous || format == Format::Preserve)
    return recorder.layouts().is_contiguous(value, row_major(rank));
  return rank == (format == Format::ChannelsLast ? 4 : 5) &&
         recorder.layouts().is_contiguous(value, channels_last(rank));
}

IValue number_in(Recorder& recorder, Value* value, std::string_view conversion) {
  const Number number = recorder.number_in(value);
  const std::optional<Number> result = conversion.empty() ? number : compute(conversion, {number});
  if (!result)
    fail<UnsupportedError>("{}() needs fixed sizes\n  help: fix them with --shape", conversion);
  return stand_in(recorder, *result);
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
  if (kind == "aten::numel") return tensor.sym_numel();
  if (kind == "aten::len") return tensor.sym_size(0);
  if (kind == "prim::data")
    return stand_in(recorder, recorder.tensor("aten.detach", {interception.to_value(tensor)}));
  if (!conversions.contains(kind)) return about_layout(recorder, kind, stack);
  return number_in(recorder, interception.to_value(tensor), conversions.at(kind));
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

IValue list_in_script(Recorder& recorder, Value* value, const c10::TypePtr& type) {
  const bool is_list = type->kind() == c10::TypeKind::ListType;
  if (is_list != (value->type().rank() > 0))
    fail("{} cannot become a {}", value->type(), type->annotation_str());
  if (!is_list) return number_in(recorder, value, type->annotation_str());
  const Sym& length = value->type().sizes[0];
  if (!length.is_constant())
    fail<UnsupportedError>("tolist() needs fixed sizes\n  help: fix them with --shape");
  c10::impl::GenericList list(type->containedType(0));
  for (int64_t i = 0; i < length.example(); ++i) {
    list.push_back(list_in_script(recorder, recorder.tensor("aten.select.int", {value, 0, i}),
                                  type->containedType(0)));
  }
  return list;
}

void make_tensor_in_script(Recorder& recorder, Stack& stack, const std::function<void()>& run) {
  const IValue data = stack[0];
  stack[0] = with_plain_number(data);
  run();
  const at::Tensor made = stack.back().toTensor();
  stack = {stand_in(recorder, is_symbolic(data)
                                  ? stacked(recorder, data, from_torch(made.scalar_type()))
                                  : Interception(recorder).to_value(made))};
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
