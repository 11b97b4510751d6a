#include "driver/optimization.h"

#include <algorithm>
#include <ranges>

#include "graphopt/passes.h"
#include "ops/default_dtype.h"
#include "ops/shapes.h"
#include "passes/decomposition.h"
#include "passes/partition.h"
#include "report/graph_survey.h"
#include "rules/recomposition.h"
#include "support/format.h"
#include "targets/opsets.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

void clean_up(Graph& graph) {
  remove_identities(graph);
  eliminate_common_subexpressions(graph);
  eliminate_dead_code(graph);
}

// libtorch folds constants in this process, whose default dtype is f32.
void fold(Graph& graph) {
  if (graph.default_dtype != DType::F32) {
    for (Node* node : graph.nodes()) ops::pin_default_dtype(*node);
  }
  fold_constants(graph);
}

// The process that runs a library may have any default dtype.
void pin_default_dtype_of_fallbacks(Graph& graph, const Target& target) {
  if (!targets::generates(target, graph.ops().get("aten._to_copy"))) return;
  for (Node* node : graph.nodes()) {
    if (node->is_opaque) ops::pin_default_dtype(*node);
  }
}

Opset opset_of(const CompileOptions& options) {
  const bool emits_graph = options.emit != Emit::Library && options.emit != Emit::Source;
  return emits_graph ? options.opset : Opset::Lowered;
}

std::shared_ptr<const Target> target_of(const CompileOptions& options) {
  const Opset opset = opset_of(options);
  if (opset == Opset::Lowered) return options.target;
  if (opset != Opset::Aten && !targets::is_built_in(*options.target))
    fail("the opset '{}' cannot go with target '{}', which chooses the ops itself", opset,
         options.target->name);
  return opset == Opset::Core ? targets::core_aten() : targets::over_aten(*options.target);
}

}  // namespace

rules::Engine start_engine(Graph& graph, const CompileOptions& options, size_t most_steps) {
  // A count that is not met is explained too.
  std::vector<std::string> explained = options.explain;
  std::ranges::copy(std::views::keys(options.expect), std::back_inserter(explained));
  return {graph, options.rules, explained, most_steps};
}

void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Stages& stages) {
  Report& report = stages.report;
  const auto pass = [&](const char* name, const auto& edit) { stages.pass(name, graph, edit); };
  const Opset opset = opset_of(options);
  const std::shared_ptr<const Target> chosen = target_of(options);
  const Target& target = *chosen;
  survey_input(graph, report);
  std::vector<bool> eager_saves = saved_outputs(graph);

  const auto wanted =
      ops::joined(ops::joined(graph.keep, options.keep), targets::wanted_ops(*options.target));
  const bool is_plain =
      targets::is_built_in(*options.target) && graph.keep.empty() && options.keep.empty();
  const rules::Fusions fusions =
      options.target == cpu_target() ? rules::Fusions::ForCpu : rules::Fusions::ForGpu;
  pass("rewrite", [&](Graph&) {
    engine.rewrite(is_plain && opset == Opset::Lowered ? fusions : rules::Fusions::None);
  });
  if (!is_plain) {
    pass("recompose", [&](Graph&) {
      // An op that is put together saves what eager's own would, such as a softmax its result.
      const std::vector<bool> in_pieces = saved_outputs(graph);
      rules::recompose(graph, wanted, !options.rules);
      const std::vector<bool> whole = saved_outputs(graph);
      for (size_t i = 0; i < whole.size(); ++i)
        eager_saves[i] = eager_saves[i] || (whole[i] && !in_pieces[i]);
      rules::keep_whole(graph, options.keep);
    });
  }
  // Simplifying would undo what backward recomputes, which an earlier run has chosen already.
  const bool is_settled = graph.opset == to_string(opset) && options.emit != Emit::Library &&
                          options.emit != Emit::Source && !options.rules && options.keep.empty() &&
                          options.memory_budget == 1;
  if (!is_settled) pass("simplify", clean_up);
  if (!is_settled && !graph.constants().empty()) pass("fold", fold);
  if (opset == Opset::Whole) {
    leave_whole(graph);
  } else {
    pass("decompose", [&](Graph&) {
      if (opset == Opset::Lowered) engine.draw_sites().give_keys(graph, target);
      decompose_for(graph, target);
      if (opset == Opset::Lowered) pin_default_dtype_of_fallbacks(graph, target);
    });
    if (!is_settled) pass("simplify", clean_up);
  }
  if (!is_settled)
    pass("partition", [&](Graph&) { partition(graph, options.memory_budget, eager_saves); });
  const std::vector<Node*> partitioned = graph.nodes();
  if (options.rules) pass("pack", [&](Graph&) { engine.pack_saved(); });
  if (opset != Opset::Whole && (options.rules || !targets::is_built_in(target)))
    pass("decompose", [&](Graph&) { decompose_additions(graph, target, partitioned); });
  if (opset == Opset::Whole || opset == Opset::Aten)
    pass("expand", [&](Graph&) { expand_internal_ops(graph, target); });
  graph.opset = to_string(opset);
  stages.details.rules = engine.reports();
  survey_rules(stages.details.rules, options, report);
  survey_result(graph, target, report);
  if (!options.allow_fallback) refuse_fallbacks(graph, target);
}

std::string to_string(Opset opset) {
  return std::array{"whole", "aten", "core", "lowered"}.at(static_cast<size_t>(opset));
}

}  // namespace graphopt
