#include "rules/language/op_formula.h"

#include <algorithm>

#include "autodiff/backward.h"
#include "ir/writes.h"
#include "rules/language/calls.h"
#include "rules/language/declared_ops.h"
#include "rules/language/evaluator.h"
#include "support/format.h"

namespace graphopt::rules {
namespace {

// Declaring an op again could let formulas call each other for ever.
class Nesting {
 public:
  explicit Nesting(const Op& op) {
    constexpr int kDeepest = 32;
    if (depth() == kDeepest) fail("the formula of {} needs itself", short_op_name(op));
    ++depth();
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth(); }

 private:
  static int& depth() {
    thread_local int depth = 0;
    return depth;
  }
};

std::vector<Value*> build(const OpFormula& formula, Builder& builder, const Call& call) {
  const Nesting nesting(call.op());
  Bindings bindings(call.args().begin(), call.args().end());
  bindings.resize(formula.variables.size());
  Evaluator evaluator(bindings, &builder);
  evaluator.run(formula.steps);
  std::vector<Value*> results;
  evaluator.evaluate(*formula.results).for_each_value([&](Value* x) { results.push_back(x); });
  for (const auto& [condition, what] : evaluator.needs()) call.require(condition, what);
  const std::vector<Parameter>& declared = call.op().schema.results;
  if (results.size() != declared.size() && std::ranges::none_of(declared, &Parameter::is_list)) {
    fail("{}: the op has {} results, but 'return' gives {} tensors", formula.results->location,
         declared.size(), results.size());
  }
  return results;
}

// The formula as a graph of its own, from the call's operands to its results.
std::unique_ptr<Graph> graph_of(const Call& call) {
  auto graph = std::make_unique<Graph>(call.graph().shared_ops());
  graph->symbols = call.graph().symbols;
  graph->default_dtype = call.graph().default_dtype;
  Builder builder(*graph, Phase::Forward);
  std::vector<Arg> args;
  for (const Arg& arg : call.args()) {
    args.push_back(arg.map_values([&](const Value* operand) {
      if (operand->type().device != "cpu") builder.set_device(operand->type().device);
      return graph->add_input(operand->name(), operand->type());
    }));
  }
  for (Value* result : call.op().formula(builder, {*graph, call.op(), args}))
    graph->add_exit({.value = result});
  return graph;
}

Types infer_by_formula(const Call& call) {
  const std::unique_ptr<Graph> graph = graph_of(call);
  for (const auto& [condition, reason] : graph->guards()) call.graph().require(condition, reason);
  Types types;
  for (const Exit& result : graph->exits()) {
    const TensorType& type = result.value->type();
    types.emplace_back(contiguous_type(type.dtype, type.sizes))->device = type.device;
  }
  return types;
}

std::vector<Value*> derive_by_formula(Builder& builder, const Derivation& derivation) {
  const std::unique_ptr<Graph> pair = graph_of(derivation.node.call());
  autodiff::add_backward(*pair, derivation.is_wanted);
  return autodiff::inline_backward(builder, *pair, derivation);
}

bool calls_only_pure_ops(const OpFormula& formula, const OpTable& ops) {
  bool is_pure = true;
  const auto look = [&](const Expr& expr) {
    if (expr.kind != Expr::Kind::Call || !expr.is_tensor) return;
    for (const Op* op : ops.overloads(expr.name))
      is_pure = is_pure && !op->traits.random && !op->traits.stateful && !op->traits.effectful;
  };
  for (const Assignment& step : formula.steps) step.value->visit(look);
  formula.results->visit(look);
  return is_pure;
}

}  // namespace

void define_by_formula(Op& op, OpFormula formula, OpTable& ops) {
  if (writes_arguments(op)) fail("an op that writes to its arguments cannot have a formula");
  check_calls({.steps = formula.steps, .replacements = {formula.results}}, ops);
  if (calls_only_pure_ops(formula, ops)) {
    op.traits.stateful = false;
    if (!op.derive) op.derive = derive_by_formula;
  }
  op.formula = [formula = std::move(formula)](Builder& builder, const Call& call) {
    return build(formula, builder, call);
  };
  if (!has_shape_cases(op)) op.infer = infer_by_formula;
}

}  // namespace graphopt::rules
