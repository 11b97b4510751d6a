#include "passes/mixed_products.h"

#include <algorithm>
#include <ranges>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "ops/shapes.h"
#include "passes/decomposition.h"

namespace graphopt {
namespace {

bool is_product(const Node* node) {
  return node != nullptr && !node->is_opaque &&
         (node->op().family() == "graphopt.matmul" ||
          node->op().family() == "graphopt.mixed_matmul");
}

bool is_cast(const Node* node, DType to) {
  return node != nullptr && node->op().traits.copy && !node->is_opaque &&
         node->result()->type().dtype == to && node->call().type("self").dtype != to &&
         node->call().type("self").device == node->result()->type().device;
}

bool has_one_use(const Value& value) { return value.users().size() == 1 && value.exits().empty(); }

// A value as permutations and reshapes of another.
struct Rearranged {
  Value* source;
  std::vector<const Node*> views;  // from the value back to the source

  explicit Rearranged(Value* value) : source(value) {
    for (const Node* view = source->producer();
         view != nullptr && view->is_view() && view->results().size() == 1 &&
         (view->op().traits.permutation || view->op().traits.reshape || view->op().traits.detaches);
         view = source->producer()) {
      views.push_back(view);
      source = view->operands()[0];
    }
  }

  [[nodiscard]] bool is_only_use() const {
    return has_one_use(*source) && std::ranges::all_of(views, [](const Node* view) {
             return has_one_use(*view->result());
           });
  }

  // The same views of a tensor with the source's sizes and strides.
  Value* applied_to(Builder& builder, Value* other) const {
    for (const Node* view : std::views::reverse(views))
      other = builder.add(view->op(), ops::replaced<Arg>(view->args(), 0, other))->result();
    return other;
  }
};

bool is_only_a_gradient(const Value& value) {
  return value.phase() == Phase::Backward && value.users().empty() &&
         std::ranges::all_of(value.exits(), [&](int exit) {
           return value.graph().exits()[exit].kind == Exit::Kind::Gradient;
         });
}

// The parameter's views that give the factor but for its cast, or null.
Value* uncast(Builder& builder, Value* factor) {
  const Rearranged after(factor);
  const Node* cast = after.source->producer();
  if (!is_cast(cast, DType::BF16)) return nullptr;
  Value* wide = cast->call().value("self");
  const Value* base = wide->base();
  const bool is_weight = base->kind() == Value::Kind::Input && wide->type().dtype == DType::F32 &&
                         base->graph().inputs()[base->index()].role == Input::Role::Parameter;
  return is_weight && wide->type().strides == after.source->type().strides
             ? after.applied_to(builder, wide)
             : nullptr;
}

}  // namespace

void widen_weight_gradients(Graph& graph) {
  for (Node* cast : graph.nodes()) {
    if (!is_cast(cast, DType::F32) || !is_half(cast->call().type("self").dtype) ||
        !is_only_a_gradient(*cast->result()))
      continue;
    const Rearranged gradient(cast->call().value("self"));
    Node* product = gradient.source->producer();
    if (!is_product(product) || product->call().has("addend") ||
        product->phase != Phase::Backward || !gradient.is_only_use())
      continue;
    Value* wide = Builder(*product).call("graphopt.mixed_matmul",
                                         {product->args()[0], product->args()[1], {}, DType::F32});
    Builder builder(*cast);
    graph.replace_uses(cast->result(),
                       conform(builder, gradient.applied_to(builder, wide), *cast->result(), 0));
  }
  eliminate_dead_code(graph);
}

void read_weights_uncast(Graph& graph) {
  for (Node* node : graph.nodes()) {
    if (!is_product(node) || node->call().type("a").dtype != node->call().type("b").dtype) continue;
    Builder builder(*node);
    for (const size_t side : {1, 0}) {
      Value* wide = uncast(builder, node->args()[side].as<Value*>());
      if (wide == nullptr) continue;
      std::vector<Arg> args = {node->args()[0], node->args()[1], node->args()[2],
                               node->result()->type().dtype};
      args[side] = wide;
      graph.replace_uses(node->result(), builder.call("graphopt.mixed_matmul", std::move(args)));
      break;
    }
  }
  eliminate_dead_code(graph);
}

}  // namespace graphopt
