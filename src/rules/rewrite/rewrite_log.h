// What each rewrite took out of the graph and put in, for the report.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::rules {

struct LoggedRewrite {
  std::string rule;
  std::string place;
  std::vector<std::string> before;  // lines of the text form
  std::vector<std::string> after;
};

// Runs `rewrite`, and appends to `log` how it changed the graph, unless that is null or full.
void log_rewrite(std::vector<LoggedRewrite>* log, const Graph& graph, const std::string& rule,
                 const Node* place, const std::function<void()>& rewrite);

}  // namespace graphopt::rules
