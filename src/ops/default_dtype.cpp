#include "ops/default_dtype.h"

#include <algorithm>

#include "graphopt/builder.h"

namespace graphopt::ops {
namespace {

bool is_exact(const Value* value) {
  return value->type().dtype == DType::Bool || is_integer(value->type().dtype);
}

// With no floating-point operand, only the default can make a result real or complex.
bool gives_default(const Node& node) {
  const DType result = node.result()->type().dtype;
  return result == node.call().graph().default_dtype || result == DType::C32 ||
         result == DType::C64 || result == DType::C128;
}

bool compares_with_real(const Node& node) {
  return node.result()->type().dtype == DType::Bool && node.call().arg("other").is<Real>();
}

}  // namespace

void pin_default_dtype(Node& node) {
  if (!node.op().is_torch_builtin() || node.op().traits.view || node.results().empty() ||
      node.result() == nullptr || !std::ranges::all_of(node.operands(), is_exact) ||
      !(gives_default(node) || compares_with_real(node)))
    return;
  Graph& graph = node.call().graph();
  std::vector<Arg> args = node.args();
  if (const auto dtype = node.op().schema.find("dtype")) {
    if (args[*dtype].is_none()) args[*dtype] = node.result()->type().dtype;
  } else {
    Builder builder(graph, &node, node.phase, node.origin);
    for (size_t i = 0; i < args.size(); ++i) {
      const std::string& name = node.op().schema.parameters[i].name;
      if (name == "condition" || name == "mask") continue;
      args[i] = args[i].map_values([&](Value* operand) {
        return builder.call("aten._to_copy", {operand}, {{"dtype", graph.default_dtype}});
      });
    }
    // A cast is dense, so inference might now give the result other strides.
    if (!builder.added().empty()) node.has_recorded_types = true;
  }
  graph.set_args(node, std::move(args));
}

}  // namespace graphopt::ops
