// What a graph is compiled for: the ops that run as they are, and those that must not be left in
// it. See docs/targets.md.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

/// An op that a target runs. Without `kernel`, `build` or `function`, it stays in the graph as it
/// is.
struct NativeOp {
  std::string op;  ///< every overload of "aten.add", the one op "aten.add.Tensor", or "*" for any
  /// Why the target does not run a call, or nothing. It sees the operands in their `layouts`, and
  /// may accept a call with guards, through Call::require.
  std::function<std::string(const Call&)> objection;
  /// For the named tensor parameters, the dense order of dims, given the rank: `channels_last`,
  /// `row_major` or any other. An operand that lies otherwise is copied.
  std::map<std::string, std::function<DimOrder(int)>> layouts;
  /// A custom op to call in its place, with the same arguments and results: "acme::upsample".
  std::string kernel;
  /// Or builds the results from other ops, which must find their own way down.
  std::function<std::vector<Value*>(Builder&, const Call&)> build;
  /// Whether graphopt generates its code, so that only calls with a lowering are accepted.
  /// Otherwise a library calls it through libtorch's dispatcher.
  bool is_generated = false;
  /// Or the C function that a library calls for it.
  std::shared_ptr<const NativeFunction> function;
};

struct Target {
  std::string name;
  std::vector<Op> ops;                 ///< the custom ops that `build` calls
  std::vector<NativeOp> native;        ///< the first that accepts a call gets it
  std::vector<std::string> forbidden;  ///< named as in NativeOp::op
  /// Whether libtorch may run an ATen op that has no other way down.
  bool has_fallback = false;
  /// Runs what this target neither lists nor forbids.
  std::shared_ptr<const Target> base;
  /// The code generator, "cpu" or "cuda". If empty, that of `base`, or else the CPU's.
  std::string backend;
};

/// These generate every op that has a lowering, and fall back on libtorch.
std::shared_ptr<const Target> cpu_target();
std::shared_ptr<const Target> cuda_target();

/// `file` is for messages.
std::shared_ptr<const Target> parse_target(std::string_view text,
                                           const std::string& file = "<target>");
/// Reads a target file, or loads a plugin for good and calls its `graphopt_target`.
std::shared_ptr<const Target> load_target(const std::filesystem::path& path);

/// Rewrites the graph into ops that the target runs, decomposing no further than that needs.
/// Throws an UnsupportedError that lists the ops that have no way down.
void decompose_for(Graph& graph, const Target& target);

}  // namespace graphopt

/// What a target's plugin defines.
extern "C" void graphopt_target(graphopt::Target& target);
