#include <algorithm>

#include "graphopt/passes.h"
#include "ops/torch_ops.h"
#include "support/format.h"

namespace graphopt {
namespace {

// A larger result costs more to store in the library than to compute.
constexpr int64_t kLargestFoldedBytes = 1 << 20;

bool is_constant(const Value* value) { return value->kind() == Value::Kind::Constant; }

bool can_be_constant(const Value* value) {
  if (value == nullptr) return true;
  const TensorType& type = value->type();
  return type.bytes().is_constant() && type.bytes().constant_term() <= kLargestFoldedBytes &&
         type.offset == 0 && type.device == "cpu" && is_dense(type);
}

// Factories are left to the kernels, which compute them without touching memory.
bool is_foldable(const Node& node, const std::unordered_set<const Value*>& output_bases) {
  const std::vector<Value*> operands = node.operands();
  return node.is_pure() && node.op().is_torch_builtin() && !operands.empty() &&
         std::ranges::all_of(operands, is_constant) &&
         std::ranges::all_of(node.results(), can_be_constant) &&
         !(node.is_view() && output_bases.contains(operands[0]));
}

}  // namespace

void fold_constants(Graph& graph) {
  auto output_bases = graph.output_bases();
  for (Node* node : graph.nodes()) {
    if (!is_foldable(*node, output_bases)) continue;
    std::vector<const std::string*> operands;
    for (const Value* operand : node->operands())
      operands.push_back(graph.constants()[operand->index()].bytes.get());
    std::vector<std::string> results;
    // A lone constant is copied as it is, which spares most graphs the loading of libtorch.
    if (node->op().simplify && node->op().simplify(*node) == node->operands()[0]) {
      results = {*operands[0]};
    } else {
      try {
        results = ops::run_in_torch(*node, operands);
      } catch (const UnsupportedError&) {
        continue;  // The error belongs to run time, and a symbolic argument is known only then.
      }
    }
    for (Value* result : node->results()) {
      if (result == nullptr) continue;
      Value* constant =
          graph.add_constant(result->name(), result->type(), std::move(results[result->index()]));
      if (output_bases.contains(result)) output_bases.insert(constant);
      graph.replace_uses(result, constant);
    }
    graph.erase(*node);
  }
}

}  // namespace graphopt
