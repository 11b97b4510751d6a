// An exported program, run node by node through the dispatcher as its own module would be.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "frontend/torch/composites.h"
#include "frontend/torch/exported_schema.h"
#include "frontend/torch/interception.h"
#include "frontend/torch/real_model.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

using c10::IValue;
using torch::jit::Stack;
using Frame = std::map<std::string, IValue>;

// Of the node that an Argument refers to. Null for a literal or a list.
const std::string* reference_in(const Json& argument) {
  const auto [kind, value] = Variant(argument);
  if (kind == "as_tensor") return &name_of(value);
  if (kind == "as_optional_tensor") return reference_in(value);
  return value.contains("as_name") ? &text_in(value, "as_name") : nullptr;
}

void assign(const Json& argument, const IValue& value, Frame& frame) {
  if (const std::string* name = reference_in(argument)) frame[*name] = value;
  if (!is_list_kind(Variant(argument).kind)) return;
  for (size_t i = 0; const Json& item : elements(argument))
    assign(item, value.toListRef().at(i++), frame);
}

IValue list_of(const Stack& values) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const IValue& value : values) list.push_back(value);
  return list;
}

bool is_true(const IValue& value) {
  return value.isTensor() ? value.toTensor().is_nonzero() : value.toBool();
}

class RealExport final : public RealModel {
 public:
  RealExport(const Archive& archive, const Graph& graph)
      : file_(archive), scratch_({std::shared_ptr<OpTable>(), &graph.ops()}) {
    const ExportedSizes sizes(file_.program(), scratch_);
    std::map<std::string, c10::Storage> storages;  // by record
    for (const Json& spec : file_.specs("input_specs")) {
      const auto [kind, value] = Variant(spec);
      const Json* label = optional_member(value, (kind + "_name").c_str());
      if (label == nullptr || !file_.payloads().contains(*label)) continue;
      const ExportedFile::Payload& payload = file_.payload(*label);
      c10::Storage& storage = storages[payload.record];
      if (!storage) {
        const std::string bytes = archive.read(payload.record);
        storage = at::empty({std::ssize(bytes)}, c10::kByte).storage();
        std::ranges::copy(bytes, static_cast<char*>(storage.mutable_data()));
      }
      const TensorType type = sizes.type(*payload.meta);
      const at::Tensor tensor = at::empty({0}, to_torch(type.dtype));
      tensor.set_(storage, type.offset.example(), fixed(type.sizes), fixed(type.strides));
      by_label_[*label] = stored_[name_of(member(value, "arg"))] = tensor;
    }
  }

 private:
  static std::vector<int64_t> fixed(const Shape& values) {
    std::vector<int64_t> numbers;
    std::ranges::transform(values, std::back_inserter(numbers), &Sym::example);
    return numbers;
  }

  IValue find(const std::string& label) override {
    return by_label_.contains(label) ? by_label_.at(label) : IValue();
  }

  IValue run(const std::vector<at::Tensor>& arguments) override {
    const DefaultDtype default_dtype(file_.default_dtype());
    Frame frame = stored_;
    for (size_t i = 0, next = 0; const Json& spec : file_.specs("input_specs")) {
      const Json& input = list_in(file_.graph(), "inputs").at(i++);
      if (!spec.contains("user_input")) continue;
      if (input.contains("as_tensor")) assign(input, arguments.at(next++), frame);
      if (input.contains("as_sym_int")) assign(input, arguments.at(next++).item(), frame);
    }
    const Stack outputs = run_graph(file_.graph(), frame);
    Stack results;
    for (size_t i = 0; const Json& spec : file_.specs("output_specs")) {
      const auto [kind, value] = Variant(spec);
      const IValue& output = outputs.at(i++);
      if (!kind.ends_with("_mutation")) {
        results.push_back(output);
        continue;
      }
      const std::string& name = text_in(value, (kind.substr(0, kind.rfind('_')) + "_name").c_str());
      (kind == "user_input_mutation" ? frame : by_label_)
          .at(name)
          .toTensor()
          .copy_(output.toTensor());
    }
    return list_of(results);
  }

  Stack run_graph(const Json& graph, Frame& frame) {
    for (const Json& node : list_in(graph, "nodes")) {
      const std::string& target = text_in(node, "target");
      const Stack results =
          in_context([&] { return target; }, [&] { return run_node(node, target, frame); });
      const Json& outputs = list_in(node, "outputs");
      // Only an op's schema says whether several results are one list.
      const bool is_packed = target.starts_with("torch.ops.higher_order.") && outputs.size() == 1 &&
                             is_list_kind(Variant(outputs[0]).kind);
      for (size_t i = 0; i < std::min(outputs.size(), results.size()); ++i)
        assign(outputs[i], is_packed ? list_of(results) : results[i], frame);
    }
    Stack outputs;
    for (const Json& output : list_in(graph, "outputs")) outputs.push_back(value_of(output, frame));
    return outputs;
  }

  Stack run_node(const Json& node, const std::string& target, const Frame& frame) {
    constexpr std::string_view kOps = "torch.ops.";
    const Json& inputs = list_in(node, "inputs");
    const std::string name = target.substr(target.rfind('.') + 1);
    if (target.starts_with("torch.ops.higher_order.")) return run_higher_order(name, inputs, frame);
    if (target.starts_with(kOps)) return run_op(target.substr(kOps.size()), inputs, frame);
    return {run_python(name, operands_from(0, inputs, frame))};
  }

  Stack run_op(std::string name, const Json& inputs, const Frame& frame) {
    const std::string overload = name.substr(name.rfind('.') + 1);
    name.erase(name.rfind('.')).replace(name.find('.'), 1, "::");
    const auto op =
        c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
    if (!op) fail<UnsupportedError>("no such op is registered in this process");
    Stack stack;
    for (const c10::Argument& parameter : op->schema().arguments()) {
      const auto given = std::find_if(inputs.begin(), inputs.end(), [&](const Json& input) {
        return name_of(input) == parameter.name();
      });
      stack.push_back(given != inputs.end()
                          ? value_of(member(*given, "arg"), frame, parameter.real_type())
                          : parameter.default_value().value_or(IValue()));
    }
    op->callBoxed(stack);
    return stack;
  }

  // A function of Python's on numbers, such as "floordiv" or "sym_max".
  IValue run_python(std::string name, const Stack& operands) {
    if (name == "getitem") return operands.at(0).toListRef().at(operands.at(1).toInt());
    if (name == "sym_ite") return operands.at(is_true(operands.at(0)) ? 1 : 2);
    if (name == "pos") return operands.at(0);
    if (const size_t prefix = name.find("sym_"); prefix != std::string::npos)
      name.erase(0, prefix + std::strlen("sym_"));
    if (name.ends_with('_')) name.pop_back();
    std::vector<Number> numbers;
    for (const IValue& operand : operands) numbers.push_back(number_behind(operand).value());
    const std::optional<Number> result = compute(name, numbers);
    if (!result) fail<UnsupportedError>("it cannot be run without Python");
    return stand_in(recorder_, *result);
  }

  Stack run_higher_order(const std::string& name, const Json& inputs, const Frame& frame) {
    const auto call = [&](size_t graph_at, const Stack& operands) {
      const Json& graph = inner_graph(member(inputs.at(graph_at), "arg"));
      Frame inner;
      for (size_t i = 0; const Json& input : list_in(graph, "inputs"))
        assign(input, operands.at(i++), inner);
      return run_graph(graph, inner);
    };
    const auto value = [&](size_t at) { return value_of(member(inputs.at(at), "arg"), frame); };
    if (name == "wrap_with_set_grad_enabled") return call(1, operands_from(2, inputs, frame));
    if (name == "wrap_with_autocast" && !is_true(value(2)))
      return call(4, operands_from(5, inputs, frame));
    if (name == "cond") return call(is_true(value(0)) ? 1 : 2, value(3).toListRef().vec());
    if (name != "while_loop") fail<UnsupportedError>("it cannot be run without Python");
    Stack operands = value(2).toListRef().vec();
    const Stack additional = value(3).toListRef().vec();
    const size_t carried = operands.size();
    operands.insert(operands.end(), additional.begin(), additional.end());
    while (is_true(call(0, operands).at(0))) std::ranges::copy(call(1, operands), operands.begin());
    operands.resize(carried);
    return operands;
  }

  Stack operands_from(size_t first, const Json& inputs, const Frame& frame) {
    Stack operands;
    for (size_t i = first; i < inputs.size(); ++i)
      operands.push_back(value_of(member(inputs[i], "arg"), frame));
    return operands;
  }

  IValue value_of(const Json& argument, const Frame& frame,
                  const c10::TypePtr& type = c10::AnyType::get()) {
    const auto [kind, value] = Variant(argument);
    const c10::TypePtr plain =
        type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
    const bool takes_list = plain->kind() == c10::TypeKind::ListType;
    if (is_list_kind(kind)) {
      c10::impl::GenericList list(takes_list ? plain->containedType(0) : plain);
      for (const Json& item : elements(argument))
        list.push_back(value_of(item, frame, list.elementType()));
      return list;
    }
    Arg literal;
    if (const std::string* name = reference_in(argument)) {
      const std::optional<Number> number = number_behind(frame.at(*name));
      if (!number) return frame.at(*name);
      literal = to_arg(*number).value();
    } else if (kind.starts_with("as_sym_") || kind == "as_optional_tensor") {
      return value_of(value, frame, type);
    } else {
      literal = plain_arg(kind, value);
    }
    if (plain->kind() == c10::TypeKind::FloatType && literal.is<Sym>()) literal = literal.to_real();
    return from_arg(recorder_, literal, type, {});
  }

  ExportedFile file_;
  // Nothing is recorded, since no number here is symbolic, but the conversions take a recorder.
  Graph scratch_;
  Recorder recorder_{scratch_, {}};
  Frame stored_;  // by the name of its placeholder
  Frame by_label_;
};

}  // namespace

std::unique_ptr<RealModel> open_exported_program(const Archive& archive, const Graph& graph) {
  return std::make_unique<RealExport>(archive, graph);
}

}  // namespace graphopt::readers
