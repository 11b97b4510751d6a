#include "rules/rewrite/rehearsal.h"

#include <algorithm>
#include <ranges>

#include "rules/language/declared_ops.h"
#include "rules/language/evaluator.h"
#include "support/format.h"
#include "targets/kernels.h"

namespace graphopt::rules {

bool calls_declared_op(const Rule& rule, OpTable& ops) {
  bool is_found = false;
  const auto look = [&](const Expr& expr) {
    if (expr.kind != Expr::Kind::Call || !expr.is_tensor) return;
    for (const Op* op : ops.overloads(expr.name))
      is_found = is_found || has_shape_cases(*op) || !op->kernels.empty();
  };
  for (const Assignment& step : rule.steps) step.value->visit(look);
  for (const ExprRef& replacement : rule.replacements) replacement->visit(look);
  return is_found;
}

void convert_as_matched(Builder& builder, const Site& site, std::vector<Value*>& replacements) {
  if (site.rule->target != Rule::Target::Pattern) return;
  for (size_t i = 0; i < replacements.size(); ++i) {
    const Expr* pattern = site.rule->patterns[i].get();
    if (pattern->kind == Expr::Kind::Variable && !pattern->operands.empty())
      pattern = pattern->operands[0].get();
    const DType dtype = site.outputs[i]->type().dtype;
    if (pattern->is_named_pattern && site.rule->unpacking.empty() && !site.rule->is_in_group &&
        replacements[i]->type().dtype != dtype)
      replacements[i] = builder.call("aten._to_copy", {replacements[i]}, {{"dtype", dtype}});
  }
}

Rehearsal::Rehearsal(Graph& graph, const Site& site)
    : builder(graph, site.outputs[0]->phase()), guard_count_(graph.guards().size()) {
  builder.set_device(site.outputs[0]->type().device);
  Bindings bindings = site.bindings;
  Evaluator evaluator(bindings, &builder);
  evaluator.before_adding = [&](const Call& call) {
    last_op = &call.op();
    refusal = refusal_by_shape_cases(call);
    if (refusal.empty()) refusal = targets::refusal_by_kernels(call);
    if (!refusal.empty()) fail("{}", refusal);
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
  convert_as_matched(builder, site, replacements);
  nodes = builder.added();
}

Rehearsal::~Rehearsal() {  // NOLINT(bugprone-exception-escape): nothing else uses the nodes.
  Graph& graph = builder.graph();
  for (Node* node : std::views::reverse(builder.added())) graph.erase(*node);
  graph.truncate_guards(guard_count_);
}

}  // namespace graphopt::rules
