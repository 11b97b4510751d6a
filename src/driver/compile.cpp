// The stages in their order. Those over the graph are in optimization.cpp.
#include "graphopt/compile.h"

#include "codegen/cpu/backend.h"
#include "codegen/cuda/backend.h"
#include "driver/compilation.h"
#include "driver/optimization.h"
#include "format/optimizer.h"
#include "format/weights.h"
#include "frontend/training.h"
#include "graphopt/json.h"
#include "graphopt/text.h"
#include "loops/freezing.h"
#include "loops/lowering.h"
#include "ops/native_calls.h"
#include "ops/torch_ops.h"
#include "passes/contiguous_ports.h"
#include "passes/decomposition.h"
#include "report/budgets.h"
#include "report/description.h"
#include "report/program_survey.h"
#include "support/files.h"
#include "support/format.h"
#include "targets/kernels.h"
#include "targets/queries.h"
#include "verify/verification.h"

namespace graphopt {
namespace {

// For the compilations that serve another.
CompileOptions unobserved(CompileOptions options) {
  options.expect.clear();
  options.explain.clear();
  options.wants_page = false;
  options.on_progress = nullptr;
  options.after_pass = nullptr;
  return options;
}

std::unique_ptr<Backend> backend_for(const CompileOptions& options) {
  const std::string name = targets::backend_of(*options.target);
  if (name == "cpu") return cpu::make_backend(options.arch);
  if (name != "cuda") fail("there is no code generator named '{}'", name);
  return cuda::make_backend(
      {options.arch, options.tf32_products, options.tf32_convolutions, options.deterministic,
       options.deterministic || options.deterministic_convolutions, options.cuda_graphs});
}

void lower_opaque(const Target& target, Lowering& lowering, const Node& node) {
  if (auto function = targets::function_for(target, node))
    return ops::lower_natively(lowering, node, std::move(function));
  if (const Op& op = node.op(); !op.kernels.empty() && !op.is_registered) {
    const std::string refusal = targets::refusal_by_kernels(node.call());
    fail<UnsupportedError>(
        "{}\n  help: give the op another kernel or a formula, or 'kernel registered' if libtorch "
        "has it",
        refusal.empty()
            ? fmt::format("{} has no kernel for target '{}'", short_op_name(op), target.name)
            : refusal);
  }
  ops::lower_in_torch(lowering, node);
}

// With sizes from the data, one call runs several plans, which do not share what they hold.
bool gains_from_holding(const std::vector<Launch>& launches) {
  const auto calls = [&]<class Routine>() {
    return std::ranges::any_of(launches, [](const Launch& launch) {
      const auto* call = std::get_if<RoutineCall>(&launch.work);
      return call != nullptr && call->is<Routine>();
    });
  };
  return calls.operator()<Routines::TorchCall>() && !calls.operator()<BindSize>();
}

Source generate(const Graph& graph, const CompileOptions& options, Stages& stages,
                bool is_subgraph);

Source generate_subgraph(const Graph& subgraph, const Graph& outer, CompileOptions options,
                         Report& outer_report) {
  const std::unique_ptr<Graph> graph = subgraph.clone();
  make_ports_contiguous(*graph);
  graph->keep = outer.keep;
  options.rules.reset();
  options.freeze = false;
  options.most_rewrites.reset();
  rules::Engine engine = start_engine(*graph, options);
  Stages stages(options);
  optimize(*graph, engine, options, stages);
  Source source = generate(*graph, options, stages, true);
  add_calls(outer_report, stages.report);
  return source;
}

Source generate(const Graph& graph, const CompileOptions& options, Stages& stages,
                bool is_subgraph) {
  const std::unique_ptr<Backend> backend = backend_for(options);
  backend->check_devices(graph);
  LoopProgram loops = stages.run("lower", [&] {
    return Lowering::run(graph, std::bind_front(lower_opaque, std::cref(*options.target)),
                         backend->lowering_style());
  });
  // On a GPU the caller copies the stored weights itself, so they are frozen only on request.
  const bool freezes = options.freeze || (has_weights(graph) && backend->name() == "cpu");
  if (freezes && !graph.has_backward) freeze_weights(loops, graph);
  const std::vector<Launch> launches = stages.run("fuse", [&] { return backend->schedule(loops); });
  const MemoryPlan memory = stages.run("plan", [&] {
    return plan_memory(loops.buffers, launches, !is_subgraph && gains_from_holding(launches));
  });
  std::vector<Source> subgraphs;
  subgraphs.reserve(loops.subgraphs.size());
  for (const Subgraph& subgraph : loops.subgraphs)
    subgraphs.push_back(generate_subgraph(*subgraph, graph, unobserved(options), stages.report));
  Source source = stages.run(
      "emit", [&] { return emit_source(*backend, graph, loops, launches, memory, subgraphs); });
  source.description = describe_library(graph, options, stages.report);
  survey_program(launches, memory, source, stages.report);
  if (options.wants_page) {
    report::add_steps(stages.details, loops, launches, memory, source.kernel_of);
    for (const KernelText& kernel : source.kernels) stages.details.sources.push_back(kernel.body);
  }
  return source;
}

std::string run_stages(Graph& graph, rules::Engine& engine, const CompileOptions& options,
                       Stages& stages) {
  optimize(graph, engine, options, stages);
  // Another target's kernels are verified as one more rewrite.
  if (options.target != cpu_target())
    stages.report.rewrites.push_back(fmt::format("target '{}'", options.target->name));
  if (options.emit == Emit::Json) return to_json(graph);
  if (options.emit == Emit::Ir) return to_text(graph);
  if (options.emit == Emit::Dot) return to_dot(graph);
  const Source source = generate(graph, options, stages, false);
  const std::unique_ptr<Backend> backend = backend_for(options);
  if (options.emit == Emit::Source) return single_unit(*backend, source);
  const auto progress = [&](int done, int total) {
    if (options.on_progress) options.on_progress("build", done, total);
  };
  return stages.run("build", [&] {
    return backend->build(source, graph.inputs(), progress, stages.report.kernel_files);
  });
}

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

double verify_rewrites(Graph& original, const std::filesystem::path& archive,
                       const std::vector<std::string>& rewrites, const std::string& artifact,
                       const CompileOptions& options) {
  // A whole step is verified as its pair, since Adam magnifies the rounding of a tiny gradient.
  const bool is_step = original.has_backward && has_optimizer(original);
  if (is_step) remove_optimizer(original);
  const std::unique_ptr<Graph> reference = original.clone();
  spell_out_formulas(*reference, [](const Op& op) { return !ops::is_registered_here(op); });
  return verify_against_torch(*reference, archive, rewrites, [&](size_t steps) {
    if (steps == rewrites.size() && options.emit == Emit::Library && !is_step) return artifact;
    CompileOptions partial = unobserved(options);
    if (steps < rewrites.size()) partial.target = cpu_target();
    partial.most_rewrites = steps;
    partial.emit = Emit::Library;
    partial.allow_fallback = true;
    const std::unique_ptr<Graph> copy = original.clone();
    rules::Engine stopping = start_engine(*copy, partial);
    Stages stages(partial);
    return run_stages(*copy, stopping, partial, stages);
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

Compilation compile_in(Stages& stages, Graph& graph, const CompileOptions& options,
                       const std::filesystem::path& archive) {
  if (options.after_pass) options.after_pass("read", graph);
  targets::declare_ops(*options.target, graph.ops());
  complete_custom_ops(graph.ops(), options);
  if (options.train) stages.pass("differentiate", graph, make_trainable);
  const std::unique_ptr<Graph> original = options.verify ? graph.clone() : nullptr;
  rules::Engine engine = start_engine(graph, options);
  if (options.wants_page) engine.log_to(stages.details.rewrites);
  std::string artifact = run_stages(graph, engine, options, stages);
  Report& report = stages.report;
  if (options.verify) {
    report.verified_error = stages.run("verify", [&] {
      return verify_rewrites(*original, archive, report.rewrites, artifact, options);
    });
  }
  if (options.wants_page) report.page = report::to_html(graph, report, stages.details);
  if (options.on_report) options.on_report(report);
  return {std::move(artifact), std::move(report)};
}

Compilation compile(Graph& graph, const CompileOptions& options) {
  check_options(options);
  Stages stages(options);
  Compilation compilation = compile_in(stages, graph, options, {});
  check_budgets(options, compilation.report);
  return compilation;
}

}  // namespace graphopt
