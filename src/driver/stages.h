// Runs a compilation's stages, and keeps the record of them.
#pragma once

#include <chrono>

#include "graphopt/compile.h"
#include "report/page.h"

namespace graphopt {

class Stages {
 public:
  explicit Stages(const CompileOptions& options) : options_(options) {}

  Report report;
  report::Details details;  // if the options ask for a page

  template <class Work>
  auto run(const char* name, const Work& work) {
    using Clock = std::chrono::steady_clock;
    if (options_.on_progress) options_.on_progress(name, 0, 0);
    const auto start = Clock::now();
    auto result = work();
    report.stage_seconds.emplace_back(name,
                                      std::chrono::duration<double>(Clock::now() - start).count());
    return result;
  }

  // Verifies the graph afterwards.
  void pass(const char* name, Graph& graph, const std::function<void(Graph&)>& edit);

 private:
  const CompileOptions& options_;
};

}  // namespace graphopt
