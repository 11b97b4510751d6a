// The whole compiler, as the command line runs it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/graph.h"
#include "graphopt/read.h"
#include "graphopt/rules.h"
#include "graphopt/target.h"
#include "graphopt/version.h"

namespace graphopt {

enum class Emit : uint8_t { Library, Json, Ir, Source, Dot };

/// The ops of a graph that is emitted as JSON or text, unless a target other than the CPU says.
enum class Opset : uint8_t {
  Whole,    ///< the model's own and the rules'; nothing is decomposed
  Aten,     ///< decomposed as for the CPU, as far as that gives ATen ops
  Core,     ///< Core ATen
  Lowered,  ///< what the code generator gets, with graphopt's internal ops
};
std::string to_string(Opset opset);

/// The passes over the graph, some of which run twice or not at all; and those with what follows.
const std::vector<std::string>& pass_names();
std::vector<std::string> stage_names();
/// The built-in fusions and the optional passes.
std::vector<std::string> optional_names();

struct Report;

struct CompileOptions {
  std::vector<std::string> keep;  ///< ops that are not decomposed, such as "aten.native_layer_norm"
  bool allow_fallback = true;     ///< whether libtorch may run ATen ops; custom ops it always does
  std::string arch = "native";    ///< as g++'s -march or nvcc's -arch, or "portable"
  Emit emit = Emit::Library;
  /// Whether a graph without a backward does once all that depends only on parameters and buffers.
  bool freeze = false;
  /// Whether a GPU may round the f32 operands of these to TF32.
  bool tf32_products = false;
  bool tf32_convolutions = false;
  /// Whether a GPU must give the same bits on each run: in all ops, or at least in convolutions.
  bool deterministic = false;
  bool deterministic_convolutions = false;
  bool cuda_graphs = false;  ///< whether a GPU's library replays its launches as CUDA graphs
  bool train = false;        ///< whether to derive a backward for a graph that has none
  std::vector<std::string> disable;  ///< some of optional_names()
  /// By full name, for custom ops that have no Op::derive.
  std::map<std::string, Derivative> derivatives;
  /// The custom ops that will be registered with libtorch, so that their formulas do not run.
  std::vector<std::string> registered_ops;
  /// Runs a library that calls those, where this process lacks them. It is given the library's
  /// bytes, passes it its stored weights, and returns the storage of each output.
  std::function<std::vector<std::string>(const std::string&)> run_library;

  /// A graph that they rewrite must have been read with their op table.
  std::optional<RuleSet> rules;
  std::map<std::string, int64_t> expect;  ///< rules' hit counts; any other is a CheckError
  std::vector<std::string> explain;       ///< the rules whose closest misses are reported
  /// Whether to run the library beside the graph as it was given. A difference is a CheckError.
  bool verify = false;
  /// If set, only so many of Report::rewrites are made. Verification bisects with it.
  std::optional<size_t> most_rewrites;
  /// The share of the usual saved bytes that forward may save. Backward recomputes the rest.
  double memory_budget = 1;
  std::shared_ptr<const Target> target = cpu_target();
  Opset opset = Opset::Aten;
  std::vector<ShapeHint> shapes;  ///< for compile_file, which reads the graph

  /// The most that "kernels", "fallbacks", "saved_bytes", "arena_bytes", "seconds" or
  /// "seconds.STAGE" may come to. More is a CheckError.
  std::map<std::string, double> budgets;
  bool wants_page = false;  ///< whether to fill in Report::page
  /// Called before the budgets are checked.
  std::function<void(const Report&)> on_report;
  /// Called as each stage starts, and within one that has `total` parts; never by two threads at
  /// once.
  std::function<void(std::string_view stage, int done, int total)> on_progress;
  std::function<void(std::string_view pass, const Graph&)> after_pass;
};

struct RuleReport {
  std::string name;
  int64_t hits = 0;
  int64_t replaced_backwards = 0;   ///< the hits at which the rule's own backward was put in
  int64_t recomputed_nodes = 0;     ///< the nodes of its matches that now run in backward
  std::vector<std::string> misses;  ///< the closest first, if the rule is explained
  std::string location;             ///< "norm.rules:4:1", unless it is a pass
  int64_t derived_backwards = 0;    ///< the hits at which the replacement was differentiated
  int64_t kept_backwards = 0;       ///< the hits at which the model's backward stayed
};

struct FusionReport {
  std::string name;
  int64_t hits = 0;
  std::vector<std::string> refusals;  ///< the sites that fit its pattern but stayed, and why
};

/// What a compilation did. Byte counts are at the example sizes.
struct Report {
  int64_t forward_nodes = 0;  ///< as read
  int64_t backward_nodes = 0;
  /// The nodes whose types inference did not reproduce, so that PyTorch's record was used.
  std::vector<std::string> recorded_types;
  std::vector<std::string> fallback_nodes;  ///< those that `fallbacks` counts
  std::vector<RuleReport> rules;
  std::vector<FusionReport> fusions;  ///< those that found a site
  std::vector<std::string> rewrites;  ///< each site, group and pass in order, and then the target
  /// What decided where the rules applied. At other sizes they would apply elsewhere.
  std::vector<std::string> size_conditions;
  std::vector<std::string> read_attributes;  ///< the names that rules read from modules
  /// With `verify`, the largest error of any result, relative to that result's size.
  std::optional<double> verified_error;
  int64_t saved_tensors = 0;  ///< other than inputs
  int64_t saved_bytes = 0;
  std::map<std::string, int64_t> fallbacks;   ///< calls of each ATen op that libtorch runs
  std::map<std::string, int64_t> native_ops;  ///< calls of each that the target takes whole
  std::map<std::string, int64_t> custom_ops;  ///< calls of each other op that it runs
  /// How each of those is declared, by its full name. The op that is registered must agree.
  std::map<std::string, std::string> custom_schemas;
  std::map<std::string, int64_t> native_kernels;  ///< calls of each C function
  std::map<std::string, int64_t> formulas;        ///< calls of each op that runs as its formula
  /// What the native kernels were built from, with their headers.
  std::vector<std::filesystem::path> kernel_files;
  int64_t folded_weights = 0;  ///< the stored weights that were transformed, and then dropped
  std::map<std::string, int64_t> routines;  ///< calls of each library routine
  int64_t forward_kernels = 0;
  int64_t backward_kernels = 0;
  int64_t distinct_kernels = 0;
  int64_t weight_bytes = 0;  ///< of the stored weights
  int64_t arena_bytes = 0;   ///< without the scratch memory, which depends on the thread count
  std::vector<std::pair<std::string, double>> stage_seconds;
  std::string page;  ///< self-contained HTML
};

std::string to_json(const Report& report);
/// The target's name, and the ops that capture should keep whole for it.
std::string to_json(const Target& target);
/// A few lines for people.
std::string summarize(const Report& report);

struct Compilation {
  std::string artifact;  ///< the bytes of what `emit` asked for
  Report report;
};

/// Rewrites `graph` in place, and compiles it. Threads may compile at once, each with its own
/// graph, op table and rules.
Compilation compile(Graph& graph, const CompileOptions& options = {});

/// Compiles what read_graph reads. `output` is replaced whole, or on an error left as it was.
/// Stored weights go into a library, and beside anything else as safetensors.
Report compile_file(const std::filesystem::path& input, const std::filesystem::path& output,
                    const CompileOptions& options = {});

}  // namespace graphopt
