// The stages in their order. Those over the graph are in optimization.cpp.
#include "graphopt/compile.h"

#include <algorithm>
#include <deque>

#include "driver/compilation.h"
#include "driver/generation.h"
#include "driver/optimization.h"
#include "format/optimizer.h"
#include "frontend/cases.h"
#include "frontend/training.h"
#include "graphopt/text.h"
#include "ops/torch_ops.h"
#include "passes/decomposition.h"
#include "report/budgets.h"
#include "report/description.h"
#include "report/program_survey.h"
#include "support/format.h"
#include "targets/queries.h"
#include "verify/verification.h"

namespace graphopt {
namespace {

// Adds what the caller, or a plugin, has registered with libtorch.
void complete_custom_ops(OpTable& ops, const CompileOptions& options) {
  std::set<std::string> registered;
  std::ranges::transform(options.registered_ops, std::inserter(registered, registered.end()),
                         canonical_op_name);
  std::map<std::string, Derivative> derivatives;
  for (const auto& [name, derivative] : options.derivatives)
    derivatives[canonical_op_name(name)] = derivative;
  for (const auto& [name, op] : ops.own()) {
    if (op.is_torch_builtin()) continue;
    Op completed = op;
    if (!op.derive && derivatives.contains(name)) completed.derive = derivatives.at(name);
    completed.is_registered =
        op.is_registered || registered.contains(name) || ops::is_registered_here(op);
    ops.add(std::move(completed));
  }
}

// Returns the graph as it was before any rewrite, if it is to be verified.
std::unique_ptr<Graph> rewrite(Graph& graph, const CompileOptions& options, Stages& stages) {
  if (options.after_pass) options.after_pass("read", graph);
  targets::declare_ops(*options.target, graph.ops());
  complete_custom_ops(graph.ops(), options);
  if (options.train) stages.pass("differentiate", graph, make_trainable);
  std::unique_ptr<Graph> original = options.verify ? graph.clone() : nullptr;
  rules::Engine engine = start_engine(graph, options);
  if (options.wants_page) engine.log_to(stages.details.rewrites);
  optimize(graph, engine, options, stages);
  // Another target's kernels are verified as one more rewrite.
  if (options.target != cpu_target())
    stages.report.rewrites.push_back(fmt::format("target '{}'", options.target->name));
  return original;
}

// A case that cannot be compiled is left out, and the main graph's guard refuses its sizes.
void rewrite_cases(EntryPoint& entry, CompileOptions options, Report& report) {
  options = unobserved(std::move(options));
  options.verify = false;
  if (entry.graph->has_backward || options.emit == Emit::Ir || options.emit == Emit::Dot)
    entry.cases.clear();
  std::erase_if(entry.cases, [&](Graph* graph) {
    Stages stages(options);
    try {
      rewrite(*graph, options, stages);
    } catch (const UnsupportedError&) {
      return true;
    }
    // The report is of the main graph, and must not hide that the library needs libtorch.
    const auto adds_fallback = [&](const auto& call) {
      return !report.fallbacks.contains(call.first);
    };
    return !have_same_ports(*entry.graph, *graph) ||
           std::ranges::any_of(stages.report.fallbacks, adds_fallback);
  });
}

// `stages` has one for each entry point.
SharedBytes emit(const std::vector<EntryPoint>& entries, const CompileOptions& options,
                 const std::vector<Stages*>& stages, bool has_weights_beside) {
  const EntryPoint& first = entries.front();
  if (options.emit == Emit::Json) return SharedBytes::of(to_json(*first.graph, first.cases));
  if (options.emit == Emit::Ir) return SharedBytes::of(to_text(*first.graph));
  if (options.emit == Emit::Dot) return SharedBytes::of(to_dot(*first.graph));

  const Surroundings around{.changing = state_labels(entries)};
  const CompileOptions quiet = unobserved(options);
  std::vector<EntrySource> sources;
  std::vector<Json> descriptions;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Graph& graph = *entries[i].graph;
    sources.push_back({entries[i].name, {generate(graph, options, *stages[i], around)}});
    for (const Graph* other : entries[i].cases) {
      Stages own(quiet);
      sources.back().cases.push_back(generate(*other, quiet, own, around));
    }
    descriptions.push_back(
        describe_entry_point(entries[i].name, graph, entries[i].cases, options, stages[i]->report));
    sources.back().cases.front().description = to_ascii(descriptions.back());
  }
  Source source = join_entry_points(sources, has_weights_beside);
  source.description = to_ascii(describe_library(std::move(descriptions), has_weights_beside));
  const std::unique_ptr<Backend> backend = backend_for(options);
  if (options.emit == Emit::Source) return SharedBytes::of(single_unit(*backend, source));
  const auto progress = [&](int done, int total) {
    if (options.on_progress) options.on_progress("build", done, total);
  };
  return stages[0]->run("build", [&] {
    return backend->build(source, has_weights_beside ? std::vector<Input>() : all_inputs(entries),
                          progress, stages[0]->report.kernel_files);
  });
}

// `library` is empty unless it is that of this graph alone, with its weights.
double verify_rewrites(Graph& original, const std::filesystem::path& archive,
                       const std::vector<std::string>& rewrites, std::string_view library,
                       const CompileOptions& options) {
  // A whole step is verified as its pair, since Adam magnifies the rounding of a tiny gradient.
  const bool is_step = original.has_backward && has_optimizer(original);
  if (is_step) remove_optimizer(original);
  const std::unique_ptr<Graph> reference = original.clone();
  spell_out_formulas(*reference, [](const Op& op) { return !ops::is_registered_here(op); });
  return verify_against_torch(*reference, archive, rewrites, [&](size_t steps) {
    if (steps == rewrites.size() && !library.empty() && !is_step) return std::string(library);
    CompileOptions partial = unobserved(options);
    if (steps < rewrites.size()) partial.target = cpu_target();
    partial.most_rewrites = steps;
    partial.emit = Emit::Library;
    partial.allow_fallback = true;
    const std::unique_ptr<Graph> copy = original.clone();
    rules::Engine stopping = start_engine(*copy, partial);
    Stages stages(partial);
    optimize(*copy, stopping, partial, stages);
    return std::string(emit({{kOnlyEntryPoint, copy.get()}}, partial, {&stages}, false).view);
  });
}

}  // namespace

void check_options(const CompileOptions& options) {
  if (!options.target) fail("there is no target\n  help: cpu_target() is the default");
  if (options.verify && targets::backend_of(*options.target) != "cpu")
    fail<UnsupportedError>(
        "only a library for the CPU can be verified\n  help: verify the rules with the CPU target");
  if (options.verify) check_temporary_folder_runs_code();
  check_budget_names(options);
  const std::vector<std::string> names = optional_names();
  for (const std::string& name : options.disable) {
    if (std::ranges::count(names, name) == 0) {
      fail("'{}' is neither a built-in fusion nor an optional pass\n  help: there are {}", name,
           fmt::join(names, ", "));
    }
  }
}

SharedBytes compile_in(Stages& stages, std::vector<EntryPoint>& entries,
                       const CompileOptions& options, bool has_weights_beside) {
  std::deque<Stages> later;
  std::vector<Stages*> all = {&stages};
  while (all.size() < entries.size()) all.push_back(&later.emplace_back(options));
  std::vector<CompileOptions> own(entries.size(), options);
  for (size_t i = 0; i < entries.size(); ++i) {
    if (reads_others_state(entries[i], entries)) own[i].disable.emplace_back("fold_weights");
  }
  std::vector<std::unique_ptr<Graph>> originals;
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto rewrite_all = [&] {
      originals.push_back(rewrite(*entries[i].graph, own[i], *all[i]));
      rewrite_cases(entries[i], own[i], all[i]->report);
    };
    entries.size() == 1 ? rewrite_all() : in_context([&] { return entries[i].name; }, rewrite_all);
  }
  share_weights(entries);  // those that rules have made

  SharedBytes artifact = emit(entries, options, all, has_weights_beside);
  const bool is_alone = entries.size() == 1 && options.emit == Emit::Library && !has_weights_beside;
  for (size_t i = 0; options.verify && i < entries.size(); ++i) {
    all[i]->report.verified_error = stages.run("verify", [&] {
      return verify_rewrites(*originals[i], entries[i].archive, all[i]->report.rewrites,
                             is_alone ? artifact.view : "", own[i]);
    });
  }
  Report& report = stages.report;
  if (options.wants_page) report.page = report::to_html(*entries[0].graph, report, stages.details);
  for (const Stages& other : later) add_entry_point(report, other.report);
  if (!later.empty()) {
    report.weight_bytes = 0;
    const std::unique_ptr<Graph> weights = gather_weights(entries);
    for (const Input& input : weights->inputs()) report.weight_bytes += std::ssize(*input.weight);
  }
  if (options.on_report) options.on_report(report);
  return artifact;
}

Compilation compile(Graph& graph, const CompileOptions& options) {
  check_options(options);
  Stages stages(options);
  std::vector<EntryPoint> entries = {{kOnlyEntryPoint, &graph}};
  const SharedBytes artifact = compile_in(stages, entries, options);
  check_budgets(options, stages.report);
  return {std::string(artifact.view), std::move(stages.report)};
}

}  // namespace graphopt
