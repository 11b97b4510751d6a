// The C++ of a compiled library.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "codegen/memory_plan.h"

namespace graphopt::cpu {

struct Source {
  std::vector<std::string> kernels;  // each a distinct function, which needs the prelude
  std::string tables;                // defines graphopt_program, which needs program.h
  std::set<std::string> routines;    // that the tables name; no other is linked in
};

// `description` is the JSON that the library gives about itself.
Source emit_source(const Graph& graph, const LoopProgram& program,
                   const std::vector<Launch>& launches, const MemoryPlan& memory,
                   const std::string& description);

// Self-contained translation units: at most `count` of kernels, and last the tables.
std::vector<std::string> translation_units(const Source& source, size_t count);
// All of it as one.
std::string single_unit(const Source& source);

}  // namespace graphopt::cpu
