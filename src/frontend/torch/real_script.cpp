// A TorchScript module, run by libtorch's own interpreter.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/print_handler.h>
#include <torch/csrc/jit/serialization/import.h>

#include "format/json_args.h"
#include "format/json_text.h"
#include "frontend/torch/real_model.h"

namespace graphopt::readers {
namespace {

namespace jit = torch::jit;
using c10::IValue;
using c10::TypeKind;

IValue constant_of(const Json& literal) {
  if (literal.is_string()) return literal.get<std::string>();
  const Arg arg = read_arg(literal, {}, {});
  if (arg.is<bool>()) return arg.as<bool>();
  if (arg.is<Sym>()) return arg.as<Sym>().example();
  return arg.is<Real>() ? IValue(arg.as<Real>().example()) : IValue();
}

// `description` is as conventions.h makes it.
IValue argument_of(const Json& description, c10::TypePtr type,
                   const std::vector<at::Tensor>& inputs) {
  if (description.contains("constant")) return constant_of(description["constant"]);
  if (type->kind() == TypeKind::OptionalType) type = type->containedType(0);
  if (description.contains("tensor")) {
    const at::Tensor& tensor = inputs.at(description["tensor"].get<size_t>());
    return type->kind() == TypeKind::IntType ? IValue(tensor.item<int64_t>()) : IValue(tensor);
  }
  const Json& items = description.at("items");
  if (type->kind() == TypeKind::DictType) {
    c10::impl::GenericDict dict(type->containedType(0), type->containedType(1));
    for (size_t i = 0; i < items.size(); ++i) {
      dict.insert(constant_of(description.at("context").at(i)),
                  argument_of(items[i], type->containedType(1), inputs));
    }
    return dict;
  }
  if (type->kind() == TypeKind::ListType) {
    c10::impl::GenericList list(type->containedType(0));
    for (const Json& item : items) list.push_back(argument_of(item, list.elementType(), inputs));
    return list;
  }
  std::vector<IValue> values;
  for (size_t i = 0; i < items.size(); ++i)
    values.push_back(argument_of(items[i], type->containedType(i), inputs));
  return c10::ivalue::Tuple::createNamed(std::move(values), type);
}

class RealScript final : public RealModel {
 public:
  RealScript(const Archive& archive, const Graph& graph)
      : module_(jit::load(archive.path().string(), c10::Device(c10::kCPU))),
        arguments_(parse_document(graph.metadata).at("python").at("arguments")) {}

 private:
  IValue run(const std::vector<at::Tensor>& inputs) override {
    const c10::FunctionSchema& schema = module_.get_method("forward").function().getSchema();
    std::vector<IValue> arguments;
    for (size_t i = 0; i < arguments_.size(); ++i)
      arguments.push_back(argument_of(arguments_[i], schema.arguments().at(i + 1).type(), inputs));
    const jit::GraphOptimizerEnabledGuard as_written(false);
    // Standard output may be where the compiler's result goes.
    const auto restore =
        c10::make_scope_exit([outer = jit::getPrintHandler()] { jit::setPrintHandler(outer); });
    jit::setPrintHandler([](const std::string& /*text*/) {});
    return module_(std::move(arguments));  // Unlike forward, this runs the hooks.
  }

  IValue find(const std::string& label) override {
    for (const auto& [name, value] : module_.named_attributes()) {
      if (name == label) return value;
    }
    return {};
  }

  jit::Module module_;
  Json arguments_;
};

}  // namespace

std::unique_ptr<RealModel> open_torchscript(const Archive& archive, const Graph& graph) {
  return std::make_unique<RealScript>(archive, graph);
}

}  // namespace graphopt::readers
