// The C++ of a compiled library.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "codegen/memory_plan.h"

namespace graphopt::cpu {

// A function, which needs the prelude. It is the same text in any library that has it.
struct KernelText {
  size_t hash = 0;  // which its name is made of
  std::string definition;
  std::string first_use;
};

struct Source {
  std::vector<KernelText> kernels;
  std::string tables;              // defines graphopt_program, which needs program.h
  std::set<std::string> routines;  // that the tables name; no other is linked in
};

// `description` is the JSON that the library gives about itself.
Source emit_source(const Graph& graph, const LoopProgram& program,
                   const std::vector<Launch>& launches, const MemoryPlan& memory,
                   const std::string& description);

// Self-contained translation units: those of a few kernels each, and last the tables. Adding or
// removing a kernel leaves most of them as they were.
std::vector<std::string> translation_units(const Source& source);
// All of it as one.
std::string single_unit(const Source& source);

}  // namespace graphopt::cpu
