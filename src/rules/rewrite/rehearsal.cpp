#include "rules/rewrite/rehearsal.h"

#include <algorithm>
#include <ranges>

#include "rules/language/declared_ops.h"
#include "rules/language/evaluator.h"
#include "support/format.h"

namespace graphopt::rules {

bool calls_declared_op(const Rule& rule, OpTable& ops) {
  bool is_found = false;
  const auto look = [&](const Expr& expr) {
    if (expr.kind != Expr::Kind::Call || !expr.is_tensor) return;
    for (const Op* op : ops.overloads(expr.name)) is_found = is_found || has_shape_cases(*op);
  };
  for (const Assignment& step : rule.steps) step.value->visit(look);
  for (const ExprRef& replacement : rule.replacements) replacement->visit(look);
  return is_found;
}

Rehearsal::Rehearsal(Graph& graph, const Site& site)
    : builder(graph, site.outputs[0]->phase()), guard_count_(graph.guards().size()) {
  builder.set_device(site.outputs[0]->type().device);
  Bindings bindings = site.bindings;
  Evaluator evaluator(bindings, &builder);
  evaluator.before_adding = [&](const Call& call) {
    last_op = &call.op();
    refusal = refusal_by_shape_cases(call);
  };
  try {
    evaluator.run(site.rule->steps);
    for (const ExprRef& expr : site.rule->replacements)
      evaluator.evaluate(*expr).for_each_value(
          [&](Value* value) { replacements.push_back(value); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // If that was no refusal, the real rewrite fails in the same way, and says where.
  }
  if (replacements.size() != site.outputs.size()) replacements.clear();
  nodes = builder.added();
}

Rehearsal::~Rehearsal() {  // NOLINT(bugprone-exception-escape): nothing else uses the nodes.
  Graph& graph = builder.graph();
  for (Node* node : std::views::reverse(builder.added())) graph.erase(*node);
  graph.truncate_guards(guard_count_);
}

}  // namespace graphopt::rules
