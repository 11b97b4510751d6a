// The passes over the graph. kPasses lists them in order, each with the condition for it to run.
#include "driver/optimization.h"

#include <algorithm>
#include <array>
#include <optional>
#include <ranges>

#include "driver/weight_folding.h"
#include "format/optimizer.h"
#include "format/weights.h"
#include "graphopt/passes.h"
#include "ops/default_dtype.h"
#include "ops/shapes.h"
#include "passes/decomposition.h"
#include "passes/gpu_attention.h"
#include "passes/gpu_operands.h"
#include "passes/gpu_pooling.h"
#include "passes/mixed_products.h"
#include "passes/partition.h"
#include "passes/whole_step.h"
#include "report/graph_survey.h"
#include "rules/recomposition.h"
#include "support/format.h"
#include "targets/opsets.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

bool emits_graph(const CompileOptions& options) {
  return options.emit != Emit::Library && options.emit != Emit::Source;
}

// Code is generated only from the lowered opset.
Opset opset_of(const CompileOptions& options) {
  return emits_graph(options) ? options.opset : Opset::Lowered;
}

// The options' target, or the one that stands for the opset.
std::shared_ptr<const Target> target_of(const CompileOptions& options) {
  const Opset opset = opset_of(options);
  if (opset == Opset::Lowered) return options.target;
  if (opset != Opset::Aten && !targets::is_built_in(*options.target))
    fail("the opset '{}' cannot go with target '{}', which chooses the ops itself", opset,
         options.target->name);
  return opset == Opset::Core ? targets::core_aten() : targets::over_aten(*options.target);
}

// What the passes work on, and what one leaves for another.
struct Job {
  Graph& graph;
  rules::Engine& engine;
  const CompileOptions& options;
  Opset opset;
  const Target& target;
  Report& report;
  size_t first_new_value;
  std::vector<bool> outputs_that_eager_saves;
  std::optional<std::vector<Node*>> nodes_before_packing;
};

// When a pass runs.

bool every_time(const Job& /*job*/) { return true; }

bool has_rules(const Job& job) { return job.options.rules.has_value(); }

bool wants_some_ops_whole(const Job& job) {
  return !job.graph.keep.empty() || !job.options.keep.empty() ||
         !targets::is_built_in(*job.options.target);
}

bool has_weights_to_fold(const Job& job) {
  return has_rules(job) && has_weights(job.graph) && !job.graph.has_backward &&
         job.options.emit == Emit::Library && targets::backend_of(job.target) == "cpu";
}

bool is_pair_with_optimizer(const Job& job) {
  return job.graph.has_backward && has_optimizer(job.graph);
}

bool has_formulas(const Job& job) {
  return std::ranges::any_of(job.graph.ops().own(),
                             [](const auto& entry) { return entry.second.formula != nullptr; });
}

// The fusions build internal ops.
bool opset_is_lowered(const Job& job) { return job.opset == Opset::Lowered; }

bool has_tensors_on_gpu(const Job& job) {
  return std::ranges::any_of(
      job.graph.inputs(), [](const Input& input) { return input.value->type().device != "cpu"; });
}

bool generates_cuda(const Job& job) {
  return opset_is_lowered(job) && targets::backend_of(job.target) == "cuda";
}

bool has_collectives_to_overlap(const Job& job) {
  return opset_is_lowered(job) && std::ranges::any_of(job.graph.nodes(), [](const Node* node) {
           return node->op().traits.collective;
         });
}

// False if graphopt emitted this graph, and is only asked to emit it again. What backward
// recomputes has then been chosen, and simplifying would merge it with forward again.
bool needs_optimizing(const Job& job) {
  const bool is_emitted_again = emits_graph(job.options) && job.graph.opset == to_string(job.opset);
  const bool asks_for_changes =
      has_rules(job) || !job.options.keep.empty() || job.options.memory_budget != 1;
  return !is_emitted_again || asks_for_changes;
}

bool generates_own_products(const Job& job) {
  return opset_is_lowered(job) && needs_optimizing(job) &&
         targets::generates(job.target, job.graph.ops().get("graphopt.mixed_matmul"));
}

bool has_constants_to_fold(const Job& job) {
  return needs_optimizing(job) && !job.graph.constants().empty();
}

bool opset_is_whole(const Job& job) { return job.opset == Opset::Whole; }

bool opset_is_decomposed(const Job& job) { return !opset_is_whole(job); }

bool has_pieces_to_simplify(const Job& job) {
  return opset_is_decomposed(job) && needs_optimizing(job);
}

// Packing adds whatever its rules build. Partitioning adds copies, which only the built-in targets
// are sure to run.
bool may_have_new_ops_to_decompose(const Job& job) {
  return opset_is_decomposed(job) && (has_rules(job) || !targets::is_built_in(job.target));
}

// The core opset has none left, because its target does not list them.
bool has_internal_ops_to_expand(const Job& job) {
  return job.opset == Opset::Whole || job.opset == Opset::Aten;
}

// What a pass does.

void apply_rules(Job& job) { job.engine.rewrite(); }

void recompose_wanted_ops(Job& job) {
  Graph& graph = job.graph;
  const std::vector<std::string> wanted = ops::joined(ops::joined(graph.keep, job.options.keep),
                                                      targets::wanted_ops(*job.options.target));
  const std::vector<bool> saved_by_pieces = saved_outputs(graph);
  rules::recompose(graph, job.engine, wanted, /*is_as_captured=*/!has_rules(job));
  // A recomposed op saves what eager's own op would. A softmax, for one, saves its result.
  const std::vector<bool> saved_by_whole_ops = saved_outputs(graph);
  for (size_t i = 0; i < saved_by_whole_ops.size(); ++i) {
    if (saved_by_whole_ops[i] && !saved_by_pieces[i]) job.outputs_that_eager_saves[i] = true;
  }
  rules::keep_whole(graph, job.options.keep);
}

void apply_fusions(Job& job) {
  const Target& target = *job.options.target;
  std::vector<std::string> whole = job.graph.keep;
  if (!targets::is_built_in(target)) whole = ops::joined(whole, targets::wanted_ops(target));
  job.engine.fuse({&target, std::move(whole), job.options.disable});
}

void fold_weights(Job& job) {
  fold_stored_weights(job.graph, job.first_new_value, job.options, job.report);
}

// Using an op's kernel is a step of its own, so that verification holds it against the formula.
void choose_formulas_or_kernels(Job& job) {
  std::map<const Op*, bool> runs_kernel;
  spell_out_formulas(job.graph, [&](const Op& op) {
    const auto [entry, is_new] = runs_kernel.try_emplace(&op);
    const auto is_named = [&](const std::string& name) { return targets::names(name, op); };
    const bool has_kernel =
        op.is_registered || std::ranges::any_of(job.graph.keep, is_named) ||
        std::ranges::any_of(targets::wanted_ops(*job.options.target), is_named) ||
        (opset_is_lowered(job) && !op.kernels.empty());
    if (is_new && has_kernel)
      entry->second = job.engine.take_step(fmt::format("the kernel of {}", short_op_name(op)));
    if (!entry->second) ++job.report.formulas[short_op_name(op)];
    return !entry->second;
  });
}

void simplify(Job& job) {
  remove_identities(job.graph);
  eliminate_common_subexpressions(job.graph);
  eliminate_dead_code(job.graph);
}

void fold(Job& job) {
  // libtorch folds constants in this process, whose default dtype is f32.
  if (job.graph.default_dtype != DType::F32) {
    for (Node* node : job.graph.nodes()) ops::pin_default_dtype(*node);
  }
  fold_constants(job.graph);
}

void place_attention(Job& job) {
  if (!opset_is_lowered(job)) expand_misplaced_attention(job.graph);
  // libtorch's backward is deterministic only under a setting of the whole process.
  const bool must_repeat = job.options.deterministic && job.graph.has_backward;
  if (opset_is_decomposed(job))
    replace_gpu_attention(job.graph, job.target, job.options.allow_fallback && !must_repeat);
}

void gather_pooling(Job& job) { gather_pooling_gradients(job.graph, job.target); }

void merge_into_products(Job& job) {
  widen_weight_gradients(job.graph);
  if (!generates_cuda(job)) read_weights_uncast(job.graph);
}

void suit_nvidias_libraries(Job& job) {
  const std::vector<Node*> settled = job.graph.nodes();
  pad_products(job.graph, job.options.tf32_products);
  separate_convolution_biases(job.graph);
  decompose_additions(job.graph, job.target, settled);
}

void mark_fallbacks(Job& job) { leave_whole(job.graph); }

// The process that runs a library may have any default dtype.
void pin_default_dtype_of_fallbacks(Graph& graph, const Target& target) {
  if (!targets::generates(target, graph.ops().get("aten._to_copy"))) return;
  for (Node* node : graph.nodes()) {
    if (node->is_opaque) ops::pin_default_dtype(*node);
  }
}

void decompose_for_target(Job& job) {
  if (job.opset != Opset::Lowered) return decompose_for(job.graph, job.target);
  job.engine.draw_sites().give_keys(job.graph, job.target);
  decompose_for(job.graph, job.target);
  pin_default_dtype_of_fallbacks(job.graph, job.target);
}

void choose_what_forward_saves(Job& job) {
  partition(job.graph, job.options.memory_budget, job.outputs_that_eager_saves);
}

void pack_saved_values(Job& job) {
  job.nodes_before_packing = job.graph.nodes();
  job.engine.pack_saved();
}

void decompose_new_ops(Job& job) {
  decompose_additions(job.graph, job.target, job.nodes_before_packing.value_or(job.graph.nodes()));
}

void drop_gradients(Job& job) { drop_unused_gradients(job.graph); }

void join_into_step(Job& job) {
  const std::vector<Node*> settled = job.graph.nodes();
  make_whole_step(job.graph);
  if (opset_is_decomposed(job)) decompose_additions(job.graph, job.target, settled);
}

void expand_into_aten(Job& job) { expand_internal_ops(job.graph, job.target); }

void overlap(Job& job) { overlap_collectives(job.graph); }

enum class Need : uint8_t { Required, Optional };

struct Pass {
  const char* name;  // for --dump-after, --disable and the report
  void (*run)(Job&);
  bool (*applies)(const Job&);
  Need need = Need::Required;
};

constexpr std::array kPasses = {
    Pass{"rewrite", apply_rules, every_time},
    Pass{"recompose", recompose_wanted_ops, wants_some_ops_whole},
    Pass{"fusions", apply_fusions, opset_is_lowered, Need::Optional},
    Pass{"step", drop_gradients, is_pair_with_optimizer},
    Pass{"fold_weights", fold_weights, has_weights_to_fold, Need::Optional},
    Pass{"formulas", choose_formulas_or_kernels, has_formulas},
    Pass{"simplify", simplify, needs_optimizing, Need::Optional},
    Pass{"fold", fold, has_constants_to_fold, Need::Optional},
    Pass{"decompose", place_attention, has_tensors_on_gpu},
    Pass{"gpu_pooling", gather_pooling, generates_cuda, Need::Optional},
    Pass{"decompose", mark_fallbacks, opset_is_whole},
    Pass{"decompose", decompose_for_target, opset_is_decomposed},
    Pass{"gpu_operands", suit_nvidias_libraries, generates_cuda, Need::Optional},
    Pass{"simplify", simplify, has_pieces_to_simplify, Need::Optional},
    Pass{"mixed_products", merge_into_products, generates_own_products, Need::Optional},
    Pass{"partition", choose_what_forward_saves, needs_optimizing},
    Pass{"pack", pack_saved_values, has_rules},
    Pass{"decompose", decompose_new_ops, may_have_new_ops_to_decompose},
    Pass{"step", join_into_step, is_pair_with_optimizer},
    Pass{"expand", expand_into_aten, has_internal_ops_to_expand},
    Pass{"overlap", overlap, has_collectives_to_overlap, Need::Optional},
};

}  // namespace

void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Stages& stages) {
  const std::shared_ptr<const Target> target = target_of(options);
  survey_input(graph, stages.report);
  Job job{graph,
          engine,
          options,
          opset_of(options),
          *target,
          stages.report,
          graph.value_count(),
          saved_outputs(graph)};
  for (const Pass& pass : kPasses) {
    if (pass.applies(job) && std::ranges::count(options.disable, pass.name) == 0)
      stages.pass(pass.name, graph, [&](Graph&) { pass.run(job); });
  }
  graph.opset = to_string(job.opset);
  stages.details.rules = engine.reports();
  engine.tally().add_to(stages.report);
  survey_rules(stages.details.rules, options, stages.report);
  survey_result(graph, *target, stages.report);
  if (!options.allow_fallback) refuse_fallbacks(graph, *target);
}

rules::Engine start_engine(Graph& graph, const CompileOptions& options) {
  // Rules with an expected count are explained too, so that a count that is missed has a reason.
  std::vector<std::string> explained = options.explain;
  std::ranges::copy(std::views::keys(options.expect), std::back_inserter(explained));
  return {graph, options.rules, explained, options.most_rewrites.value_or(SIZE_MAX)};
}

std::vector<std::string> optional_names() {
  std::vector<std::string> names(rules::kFusionNames.begin(), rules::kFusionNames.end());
  for (const Pass& pass : kPasses) {
    if (pass.need == Need::Optional && std::ranges::count(names, pass.name) == 0)
      names.emplace_back(pass.name);
  }
  return names;
}

const std::vector<std::string>& pass_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> distinct = {"read", "differentiate"};
    for (const Pass& pass : kPasses) {
      if (std::ranges::count(distinct, pass.name) == 0) distinct.emplace_back(pass.name);
    }
    return distinct;
  }();
  return names;
}

std::string to_string(Opset opset) {
  return std::array{"whole", "aten", "core", "lowered"}.at(static_cast<size_t>(opset));
}

}  // namespace graphopt
