#include "driver/generation.h"

#include <algorithm>

#include "codegen/cpu/backend.h"
#include "codegen/cuda/backend.h"
#include "driver/optimization.h"
#include "format/weights.h"
#include "loops/freezing.h"
#include "loops/lowering.h"
#include "ops/native_calls.h"
#include "ops/torch_ops.h"
#include "passes/contiguous_ports.h"
#include "report/program_survey.h"
#include "support/format.h"
#include "targets/kernels.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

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
  Source source = generate(*graph, options, stages, {.is_subgraph = true});
  add_calls(outer_report, stages.report);
  return source;
}

}  // namespace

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

Source generate(const Graph& graph, const CompileOptions& options, Stages& stages,
                const Surroundings& around) {
  const std::unique_ptr<Backend> backend = backend_for(options);
  backend->check_devices(graph);
  LoopProgram loops = stages.run("lower", [&] {
    return Lowering::run(graph, std::bind_front(lower_opaque, std::cref(*options.target)),
                         backend->lowering_style());
  });
  // On a GPU the caller copies the stored weights itself, so they are frozen only on request.
  const bool freezes = options.freeze || (has_weights(graph) && backend->name() == "cpu");
  if (freezes && !graph.has_backward) freeze_weights(loops, graph, around.changing);
  const std::vector<Launch> launches = stages.run("fuse", [&] { return backend->schedule(loops); });
  const MemoryPlan memory = stages.run("plan", [&] {
    return plan_memory(loops.buffers, launches,
                       !around.is_subgraph && gains_from_holding(launches));
  });
  std::vector<Source> subgraphs;
  subgraphs.reserve(loops.subgraphs.size());
  for (const Subgraph& subgraph : loops.subgraphs)
    subgraphs.push_back(generate_subgraph(*subgraph, graph, unobserved(options), stages.report));
  Source source = stages.run(
      "emit", [&] { return emit_source(*backend, graph, loops, launches, memory, subgraphs); });
  survey_program(launches, memory, source, stages.report);
  if (options.wants_page) {
    report::add_steps(stages.details, loops, launches, memory, source.kernel_of);
    for (const KernelText& kernel : source.kernels) stages.details.sources.push_back(kernel.body);
  }
  return source;
}

}  // namespace graphopt
