#include "graphopt/compile.h"

#include <algorithm>
#include <chrono>
#include <ranges>

#include "codegen/cpu/schedule.h"
#include "codegen/cpu/toolchain.h"
#include "codegen/fusion.h"
#include "driver/program_survey.h"
#include "driver/verification.h"
#include "driver/weight_files.h"
#include "graphopt/builder.h"
#include "graphopt/json.h"
#include "graphopt/passes.h"
#include "graphopt/text.h"
#include "import/weights.h"
#include "ir/consumers.h"
#include "loops/freezing.h"
#include "loops/lowering.h"
#include "ops/shapes.h"
#include "ops/torch_ops.h"
#include "passes/contiguous_ports.h"
#include "passes/decomposition.h"
#include "rules/engine.h"
#include "rules/recomposition.h"
#include "support/files.h"
#include "support/format.h"
#include "targets/opsets.h"
#include "targets/queries.h"

namespace graphopt {
namespace {

template <class Stage>
auto timed(Report& report, const char* name, const Stage& stage) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  auto result = stage();
  report.stage_seconds.emplace_back(name,
                                    std::chrono::duration<double>(Clock::now() - start).count());
  return result;
}

void clean_up(Graph& graph) {
  remove_identities(graph);
  eliminate_common_subexpressions(graph);
  eliminate_dead_code(graph);
}

void survey_input(const Graph& graph, Report& report) {
  for (const Node* node : graph.nodes()) {
    ++(node->phase == Phase::Forward ? report.forward_nodes : report.backward_nodes);
    if (node->has_recorded_types) report.recorded_types.push_back(describe(*node));
  }
  for (const Input& input : graph.inputs())
    report.weight_bytes += input.weight ? std::ssize(*input.weight) : 0;
}

bool is_fallback(const Node& node, const Target& target) {
  return node.is_opaque && ops::is_torch_builtin(node.op()) && !targets::takes_whole(target, node);
}

void survey_result(const Graph& graph, const Target& target, Report& report) {
  for (const Node* node : graph.nodes()) {
    if (!node->is_opaque) continue;
    auto& counts = !ops::is_torch_builtin(node->op()) ? report.custom_ops
                   : is_fallback(*node, target)       ? report.fallbacks
                                                      : report.native_ops;
    ++counts[short_op_name(node->op())];
    if (&counts == &report.fallbacks) report.fallback_nodes.push_back(describe(*node));
  }
  for (const Value* saved : graph.saved()) {
    if (saved->kind() == Value::Kind::Input) continue;
    ++report.saved_tensors;
    report.saved_bytes += saved->type().bytes().example();
  }
}

void refuse_fallbacks(const Graph& graph, const Target& target) {
  std::map<std::string, std::string> first_uses;
  for (const Node* node : graph.nodes()) {
    if (is_fallback(*node, target)) first_uses.emplace(node->op().name(), describe(*node));
  }
  if (first_uses.empty()) return;
  fail<UnsupportedError>(
      "fallback is off, but only libtorch can run these:\n  {}\n  help: allow fallback, or replace "
      "them by a rule",
      fmt::join(std::views::values(first_uses), "\n  "));
}

Opset opset_of(const CompileOptions& options) {
  const bool emits_graph = options.emit == Emit::Json || options.emit == Emit::Ir;
  return emits_graph ? options.opset : Opset::Lowered;
}

std::shared_ptr<const Target> target_of(const CompileOptions& options) {
  const Opset opset = opset_of(options);
  if (opset == Opset::Lowered) return options.target;
  if (opset != Opset::Aten && options.target != cpu_target())
    fail("the opset '{}' cannot go with target '{}', which chooses the ops itself", opset,
         options.target->name);
  return opset == Opset::Core ? targets::core_aten() : targets::over_aten(*options.target);
}

rules::Engine start_engine(Graph& graph, const CompileOptions& options, size_t most_steps) {
  // A count that is not met is explained too.
  std::vector<std::string> explained = options.explain;
  std::ranges::copy(std::views::keys(options.expect), std::back_inserter(explained));
  return {graph, options.rules, explained, most_steps};
}

void survey_rules(const rules::Engine& engine, const CompileOptions& options, Report& report) {
  report.rules = engine.reports();
  for (RuleReport& rule : report.rules) {
    const auto expected = options.expect.find(rule.name);
    if (expected != options.expect.end() && expected->second != rule.hits) {
      std::string notes;
      for (const std::string& miss : rule.misses) notes += "\n  note: " + miss;
      fail<CheckError>("rule '{}' was expected to apply {} times, but applied {} times{}",
                       rule.name, expected->second, rule.hits,
                       rule.hits < expected->second ? notes : "");
    }
    if (std::ranges::count(options.explain, rule.name) == 0) rule.misses.clear();
  }
}

void optimize(Graph& graph, rules::Engine& engine, const CompileOptions& options, Report& report) {
  const auto pass = [&](const char* name, const auto& run) {
    timed(report, name, [&] {
      run(graph);
      try {
        verify(graph);
      } catch (const Error& error) {
        fail<InternalError>("the pass '{}' broke the graph: {}", name, error.what());
      }
      return true;
    });
  };
  const Opset opset = opset_of(options);
  const std::shared_ptr<const Target> chosen = target_of(options);
  const Target& target = *chosen;
  survey_input(graph, report);

  const auto wanted =
      ops::joined(ops::joined(graph.keep, options.keep), targets::wanted_ops(*options.target));
  const bool is_plain =
      options.target == cpu_target() && graph.keep.empty() && options.keep.empty();
  pass("rewrite", [&](Graph&) { engine.rewrite(is_plain && opset == Opset::Lowered); });
  if (!is_plain) {
    pass("recompose", [&](Graph&) {
      rules::recompose(graph, wanted, !options.rules);
      rules::keep_whole(graph, options.keep);
    });
  }
  // Simplifying would undo what backward recomputes, which an earlier run has chosen already.
  const bool is_settled = graph.opset == to_string(opset) && options.emit != Emit::Library &&
                          options.emit != Emit::Source && !options.rules && options.keep.empty() &&
                          options.memory_budget == 1;
  if (!is_settled) pass("simplify", clean_up);
  if (!is_settled && !graph.constants().empty()) pass("fold", fold_constants);
  if (opset == Opset::Whole) {
    leave_whole(graph);
  } else {
    pass("decompose", [&](Graph&) { decompose_for(graph, target); });
    if (!is_settled) pass("simplify", clean_up);
  }
  if (!is_settled) pass("partition", [&](Graph&) { partition(graph, options.memory_budget); });
  const std::vector<Node*> partitioned = graph.nodes();
  if (options.rules) pass("pack", [&](Graph&) { engine.pack_saved(); });
  if (opset != Opset::Whole && (options.rules || chosen != cpu_target()))
    pass("decompose", [&](Graph&) { decompose_additions(graph, target, partitioned); });
  if (opset == Opset::Whole || opset == Opset::Aten)
    pass("expand", [&](Graph&) { expand_internal_ops(graph, target); });
  graph.opset = to_string(opset);
  survey_rules(engine, options, report);
  survey_result(graph, target, report);
  if (!options.allow_fallback) refuse_fallbacks(graph, target);
}

cpu::Source generate(const Graph& graph, const CompileOptions& options, Report& report);

cpu::Source generate_subgraph(const std::string& json, const Graph& outer, CompileOptions options,
                              Report& outer_report) {
  const auto graph = parse_json(json, {std::shared_ptr<OpTable>(), &outer.ops()}, "a subgraph");
  make_ports_contiguous(*graph);
  graph->keep = outer.keep;
  options.rules.reset();
  options.expect.clear();
  options.freeze = false;
  rules::Engine engine(*graph, std::nullopt, {});
  Report report;
  optimize(*graph, engine, options, report);
  cpu::Source source = generate(*graph, options, report);
  add_calls(outer_report, report);
  return source;
}

cpu::Source generate(const Graph& graph, const CompileOptions& options, Report& report) {
  require_cpu(graph);
  LoopProgram loops =
      timed(report, "lower", [&] { return Lowering::run(graph, ops::lower_in_torch); });
  if ((options.freeze || has_weights(graph)) && !graph.has_backward) freeze_weights(loops, graph);
  const std::vector<Launch> launches =
      timed(report, "fuse", [&] { return cpu::schedule(fuse(loops), loops.buffers); });
  const MemoryPlan memory =
      timed(report, "plan", [&] { return plan_memory(loops.buffers, launches); });
  std::vector<cpu::Source> subgraphs;
  subgraphs.reserve(loops.subgraphs.size());
  for (const std::string& json : loops.subgraphs)
    subgraphs.push_back(generate_subgraph(json, graph, options, report));
  cpu::Source source = timed(report, "emit", [&] {
    return cpu::emit_source(graph, loops, launches, memory,
                            describe_library(graph, options, report), subgraphs);
  });
  survey_program(launches, memory, source, report);
  return source;
}

Compilation run_stages(Graph& graph, rules::Engine& engine, const CompileOptions& options) {
  Report report;
  optimize(graph, engine, options, report);
  if (options.emit == Emit::Json) return {to_json(graph), report};
  if (options.emit == Emit::Ir) return {to_text(graph), report};
  const cpu::Source source = generate(graph, options, report);
  if (options.emit == Emit::Source) return {cpu::single_unit(source), report};
  std::string library = timed(
      report, "build", [&] { return cpu::build_library(source, graph.inputs(), options.arch); });
  return {std::move(library), report};
}

}  // namespace

const char* version() { return GRAPHOPT_VERSION; }

std::string to_string(Opset opset) {
  return std::array{"whole", "aten", "core", "lowered"}.at(static_cast<size_t>(opset));
}

Compilation compile(Graph& graph, const CompileOptions& options) {
  if (!options.target) fail("there is no target\n  help: cpu_target() is the default");
  targets::declare_ops(*options.target, graph.ops());
  const std::unique_ptr<Graph> original = options.verify ? graph.clone() : nullptr;
  rules::Engine engine = start_engine(graph, options, std::numeric_limits<size_t>::max());
  Compilation compilation = run_stages(graph, engine, options);
  if (!options.verify) return compilation;

  // Another target's kernels are checked as one more rewrite.
  std::vector<std::string> rewrites = engine.steps();
  if (options.target != cpu_target())
    rewrites.push_back(fmt::format("target '{}'", options.target->name));
  const auto library_after = [&](size_t steps) {
    if (steps == rewrites.size() && options.emit == Emit::Library) return compilation.artifact;
    CompileOptions partial = options;
    if (steps < rewrites.size()) partial.target = cpu_target();
    partial.emit = Emit::Library;
    partial.allow_fallback = true;
    partial.expect.clear();
    const std::unique_ptr<Graph> copy = original->clone();
    rules::Engine stopping = start_engine(*copy, partial, steps);
    return run_stages(*copy, stopping, partial).artifact;
  };
  compilation.report.verified_error = timed(compilation.report, "verify", [&] {
    return verify_against_torch(*original, rewrites, library_after);
  });
  return compilation;
}

Report compile_file(const std::filesystem::path& input, const std::filesystem::path& output,
                    const CompileOptions& options) {
  if (!options.target) fail("there is no target\n  help: cpu_target() is the default");
  Report reading;
  const std::unique_ptr<Graph> graph = timed(reading, "read", [&] {
    const auto keep = ops::joined(options.keep, targets::wanted_ops(*options.target));
    return read_graph(input, {options.shapes, keep},
                      options.rules ? options.rules->ops() : standard_ops());
  });
  if (!has_room_beside(output)) graph->weights_id.clear();
  auto [artifact, report] = compile(*graph, options);
  if (options.emit != Emit::Library && !graph->weights_id.empty())
    write_weights_beside(*graph, output);
  report.stage_seconds.insert(report.stage_seconds.begin(), reading.stage_seconds.begin(),
                              reading.stage_seconds.end());
  replace_file(output, artifact, options.emit == Emit::Library);
  return report;
}

}  // namespace graphopt
