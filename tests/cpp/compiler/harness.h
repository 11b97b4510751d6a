#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

#include "graphopt/builder.h"
#include "graphopt/error.h"
#include "graphopt/text.h"

namespace graphopt::testing {

using Catch::Matchers::ContainsSubstring;

inline std::unique_ptr<Graph> graph_of(std::string_view text) {
  return parse_text(text, standard_ops());
}

// Checks that `pass` turns one graph into the other, which is spelled as the printer spells it.
inline void check_pass(void (*pass)(Graph&), std::string_view before, std::string_view after) {
  const auto graph = graph_of(before);
  pass(*graph);
  verify(*graph);
  const TextOptions brief{.types = false, .origins = false};
  CHECK(to_text(*graph, brief) == to_text(*graph_of(after), brief));
}

}  // namespace graphopt::testing
