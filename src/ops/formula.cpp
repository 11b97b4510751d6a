#include "ops/formula.h"

namespace graphopt::ops {

Op formula(const std::function<Var(const Operands&)>& result) {
  return formulas([=](const Operands& x) { return std::vector<Value*>{result(x)}; });
}

Op formulas(const std::function<std::vector<Value*>(const Operands&)>& results, Strides strides) {
  const auto infer = [=](const Call& call) {
    Graph trial({std::shared_ptr<OpTable>(), &call.graph().ops()});
    trial.default_dtype = call.graph().default_dtype;
    std::vector<Arg> args;
    for (const Arg& arg : call.args()) {
      if (arg.is<std::complex<double>>()) require_native(DType::C64);
      args.push_back(arg.map_values([&](const Value* operand) {
        require_native(operand->type().dtype);
        return trial.add_input(operand->name(), operand->type());
      }));
    }
    Builder builder(trial, Phase::Forward);
    Types types;
    try {
      for (const Value* value : results({builder, {trial, call.op(), args}})) {
        types.emplace_back();
        if (value == nullptr) continue;
        const TensorType& type = value->type();
        types.back() =
            strides == Strides::OfFormula ? type : contiguous_type(type.dtype, type.sizes);
      }
    } catch (const InputError& error) {
      fail<UnsupportedError>("{}", error.what());
    }
    for (const auto& [condition, reason] : trial.guards()) call.graph().require(condition, reason);
    return types;
  };
  return {.infer = infer, .decompose = [=](Builder& builder, const Call& call) {
            return results({builder, call});
          }};
}

}  // namespace graphopt::ops
