#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

#include "graphopt/compile.h"

using Catch::Matchers::ContainsSubstring;

struct Rewritten {
  // The nodes and exits, one a line, without types or origins.
  std::string text;
  std::vector<graphopt::RuleReport> rules;

  [[nodiscard]] int64_t hits() const { return rules.at(0).hits; }
  [[nodiscard]] std::string closest_miss() const { return rules.at(0).misses.at(0); }
};

// Runs only the rewriting. The rule named "r" is explained.
Rewritten rewrite(const std::string& graph, const std::string& rules);
Rewritten rewrite(const std::string& graph, const graphopt::RuleSet& rules);

// Runs all the passes, and emits the text IR.
graphopt::Compilation compile_text(const std::string& graph, const std::string& rules,
                                   graphopt::CompileOptions options = {});

// Without the indentation, so that it can be compared with Rewritten::text.
std::string lines(const std::string& text);
