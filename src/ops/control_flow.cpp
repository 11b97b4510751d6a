// Ops that decide, while a graph runs, how the rest of it goes.
#include <algorithm>

#include "ops/registry.h"

namespace graphopt::ops {
namespace {

std::vector<Value*> tensors_of(const Call& call, std::string_view name) {
  std::vector<Value*> values;
  for (const Arg& element : call.arg(name).as<Arg::List>()) values.push_back(element.as<Value*>());
  return values;
}

std::vector<Value*> operands_of(const Call& call) {
  if (call.has("operands")) return tensors_of(call, "operands");
  return joined(tensors_of(call, "carried"), tensors_of(call, "additional"));
}

void require_same_kind(const Call& call, const TensorType& a, const TensorType& b) {
  require_same_dtype(a, b);
  require_same_sizes(call, a.sizes, b.sizes);
}

void require_truth(const TensorType& type) {
  if (type.dtype != DType::Bool || type.numel() != 1)
    fail("a condition must be one bool, not {}", type);
}

// Checks the named graph against the operands.
Types results_of(const Call& call, std::string_view name) {
  const auto& graph = call.arg(name).as<Subgraph>();
  if (graph->has_backward || !graph->exits(Exit::Kind::Mutation).empty())
    fail("'{}' must have no backward, and write to no input", name);
  if (std::ranges::any_of(graph->nodes(), [](const Node* node) {
        return node->draws() && node->op().is_torch_builtin();
      }))
    fail<UnsupportedError>("random numbers inside {} are not supported", short_op_name(call.op()));
  const std::vector<Value*> operands = operands_of(call);
  if (operands.size() != graph->inputs().size())
    fail("'{}' takes {} inputs, but is given {}", name, graph->inputs().size(), operands.size());
  for (size_t i = 0; i < operands.size(); ++i)
    require_same_kind(call, operands[i]->type(), graph->inputs()[i].value->type());
  Types types;
  for (const Exit& output : graph->exits())
    types.emplace_back(contiguous_type(output.value->type().dtype, output.value->type().sizes));
  return types;
}

Types infer_cond(const Call& call) {
  require_truth(call.type("pred"));
  const Types types = results_of(call, "true_graph");
  const Types others = results_of(call, "false_graph");
  if (types.size() != others.size())
    fail("one branch has {} results, and the other {}", types.size(), others.size());
  for (size_t i = 0; i < types.size(); ++i)
    require_same_kind(call, types[i].value(), others[i].value());
  return types;
}

Types infer_while_loop(const Call& call) {
  const Types condition = results_of(call, "cond_graph");
  if (condition.size() != 1) fail("the condition has {} results", condition.size());
  require_truth(condition[0].value());
  const Types types = results_of(call, "body_graph");
  const std::vector<Value*> carried = tensors_of(call, "carried");
  if (types.size() != carried.size())
    fail("the body has {} results for {} carried tensors", types.size(), carried.size());
  for (size_t i = 0; i < types.size(); ++i)
    require_same_kind(call, types[i].value(), carried[i]->type());
  return types;
}

// `Routine` is Routines::Cond or Routines::WhileLoop.
template <class Routine>
void call_subgraphs(Routine routine, Lowering& lowering, const Node& node) {
  for (Value* operand : operands_of(node.call()))
    routine.operands.emplace_back(lowering.operand(operand, Layout::Contiguous));
  for (const Value* result : node.results())
    routine.results.emplace_back(lowering.allocate(result, row_major(result->type().rank())));
  lowering.call({std::move(routine)});
}

void lower_cond(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const Routines::Cond cond{
      .predicate = lowering.operand(call.value("pred"), Layout::Contiguous),
      .if_true = lowering.add_subgraph(call.arg("true_graph").as<Subgraph>()),
      .if_false = lowering.add_subgraph(call.arg("false_graph").as<Subgraph>())};
  call_subgraphs(cond, lowering, node);
}

void lower_while_loop(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  const Routines::WhileLoop loop{
      .condition = lowering.add_subgraph(call.arg("cond_graph").as<Subgraph>()),
      .body = lowering.add_subgraph(call.arg("body_graph").as<Subgraph>())};
  call_subgraphs(loop, lowering, node);
}

Types infer_bind_size(const Call& call) {
  const Atom* symbol = call.sym("size").atom();
  if (symbol == nullptr || symbol->kind != Atom::Kind::Symbol)
    fail("{} is not a symbol", call.sym("size"));
  if (call.type("value").dtype != DType::I64 || call.type("value").rank() != 0)
    fail("{} is not one i64", call.type("value"));
  return {};
}

void lower_bind_size(Lowering& lowering, const Node& node) {
  const Call call = node.call();
  BindSize binding{.value = lowering.operand(call.value("value"), Layout::Any),
                   .symbol = call.sym("size")};
  if (call.has("limit")) binding.limit = call.sym("limit");
  lowering.call({std::move(binding)});
}

}  // namespace

void define_control_flow(OpTable& table) {
  define(
      table,
      {"higher_order::cond(Tensor pred, Graph true_graph, Graph false_graph, Tensor[] operands) -> "
       "Tensor[]"},
      {.infer = infer_cond, .lower = lower_cond});
  define(table,
         {"higher_order::while_loop(Graph cond_graph, Graph body_graph, Tensor[] carried, Tensor[] "
          "additional) -> Tensor[]"},
         {.infer = infer_while_loop, .lower = lower_while_loop});
  // See frontend/late_sizes.h.
  define(table, {"graphopt::bind_size(Tensor value, SymInt size, SymInt? limit=None) -> ()"},
         {.traits = {.effectful = true}, .infer = infer_bind_size, .lower = lower_bind_size});
}

}  // namespace graphopt::ops
