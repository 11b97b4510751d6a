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

std::string rehearse(Graph& graph, const Site& site) {
  const size_t guards = graph.guards().size();
  Builder builder(graph, site.outputs[0]->phase());
  builder.set_device(site.outputs[0]->type().device);
  Bindings bindings = site.bindings;
  Evaluator evaluator(bindings, &builder);
  std::string refusal;
  evaluator.before_adding = [&](const Call& call) { refusal = refusal_by_shape_cases(call); };
  try {
    evaluator.run(site.rule->steps);
    for (const ExprRef& replacement : site.rule->replacements) evaluator.evaluate(*replacement);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // If that was no refusal, the real rewrite fails in the same way, and says where.
  }
  for (Node* node : std::views::reverse(builder.added())) graph.erase(*node);
  graph.truncate_guards(guards);
  return refusal;
}

}  // namespace graphopt::rules
