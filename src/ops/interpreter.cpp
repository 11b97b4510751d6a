#include "ops/interpreter.h"

#include <cstring>

#include "ops/torch_ops.h"
#include "support/format.h"

namespace graphopt::ops {

HostTensor tensor_of(const Constant& constant) {
  HostTensor tensor(constant.value->type());
  std::memcpy(tensor.storage(), constant.bytes->data(), constant.bytes->size());
  return tensor;
}

void interpret(const Node& node, HostTensors& tensors) {
  for (const Value* result : node.results()) {
    if (result == nullptr) continue;
    tensors.emplace(result, node.is_view() ? tensors.at(node.operands()[0]).view(result->type())
                                           : HostTensor(result->type()));
  }
  if (node.is_view()) return;
  if (node.op().name() == "graphopt.copy.default")
    return tensors.at(node.result()).assign(tensors.at(node.operands()[0]).elements());
  in_context([&] { return describe(node); },
             [&] {
               run_at_example_sizes(
                   node, [&](const Value& value) { return tensors.at(&value).dlpack(); });
             });
}

}  // namespace graphopt::ops
