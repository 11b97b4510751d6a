#include "frontend/torch/stacks.h"

#include <algorithm>
#include <map>

#include "frontend/torch/interception.h"

namespace graphopt::readers {

std::optional<c10::OperatorHandle> find_op(std::string name) {
  const std::string overload = name.substr(name.rfind('.') + 1);
  name.erase(name.rfind('.')).replace(name.find('.'), 1, "::");
  return c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
}

torch::jit::Stack stack_of(Recorder& recorder, const c10::FunctionSchema& schema,
                           std::span<const Arg> args,
                           const std::function<at::Tensor(Value*)>& make) {
  std::map<const Value*, at::Tensor> made;
  const auto tensor = [&](Value* value) {
    at::Tensor& known = made[value];
    return known.defined() ? known : known = make(value);
  };
  torch::jit::Stack stack;
  for (size_t i = 0; i < args.size(); ++i)
    stack.push_back(from_arg(recorder, args[i], schema.arguments().at(i).real_type(), tensor));
  return stack;
}

std::vector<at::Tensor> flattened(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isList()) {
      std::ranges::move(flattened(value.toListRef()), std::back_inserter(tensors));
    } else {
      tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
    }
  }
  return tensors;
}

std::vector<Arg> nested_as_returns(const c10::FunctionSchema& schema, const Results& results) {
  std::vector<Arg> nested;
  auto next = results.begin();
  for (const c10::Argument& result : schema.returns()) {
    const bool is_list = result.type()->kind() == c10::TypeKind::ListType;
    const auto others = &schema.returns().back() - &result;
    const auto end = is_list ? results.end() - others : next + 1;
    nested.push_back(is_list ? Arg(Arg::List(next, end)) : *next);
    next = end;
  }
  return nested;
}

}  // namespace graphopt::readers
