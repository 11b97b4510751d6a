// The user's rewrites: rule files, and passes written in C++. See docs/rules.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "graphopt/graph.h"

namespace graphopt {

namespace rules {
struct Book;
}  // namespace rules

/// Rules, the passes that run after them, and the ops that either declare.
class RuleSet {
 public:
  /// Edits the graph, and returns at how many sites. It may add nodes anywhere and leave dead ones:
  /// afterwards the nodes are put in order, and their types are inferred again.
  using Pass = std::function<int64_t(Graph&)>;

  explicit RuleSet(std::shared_ptr<OpTable> ops = standard_ops());

  /// The table with which to read the graphs that these rules rewrite.
  [[nodiscard]] const std::shared_ptr<OpTable>& ops() const { return ops_; }

  /// Adds the ops and rules of a rule file. `file` is for messages.
  void parse(std::string_view text, const std::string& file = "<rules>");
  void read(const std::filesystem::path& file);
  void add_pass(std::string name, Pass pass);
  /// Loads a shared library for good, and calls its `graphopt_plugin` if it has one.
  void load_plugin(const std::filesystem::path& library);

 private:
  friend struct rules::Book;
  std::shared_ptr<OpTable> ops_;
  std::shared_ptr<rules::Book> book_;
};

}  // namespace graphopt

/// What a plugin defines, unless it only registers ops with libtorch.
extern "C" void graphopt_plugin(graphopt::RuleSet& rules);
