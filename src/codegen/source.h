// The source of a compiled library.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "codegen/memory_plan.h"
#include "support/stable_hash.h"

namespace graphopt {

class Backend;

// What defines a kernel, given the prelude. It is the same text in any library that has it.
struct KernelText {
  std::string body;
  std::string first_use;

  [[nodiscard]] uint64_t hash() const { return stable_hash(body); }
  [[nodiscard]] std::string name() const;
};

struct Source {
  std::vector<KernelText> kernels;
  std::string tables;              // Those of a graph define `program`. They need program.h.
  std::set<std::string> routines;  // whose factories the tables name; no other is linked in
  std::vector<std::shared_ptr<const NativeFunction>> natives;  // that the tables call
  std::vector<int> kernel_of;  // for each launch, its place among `kernels`, or -1
  std::string description;     // the JSON that the library gives about itself

  // Adds the kernels, routines and native functions that this one lacks.
  void add_code_of(const Source& other);
};

struct EntrySource {
  std::string name;
  std::vector<Source> cases;  // The first has the description.
};

// A whole library, from its graphs.
Source join_entry_points(const std::vector<EntrySource>& entries, bool has_weights_beside);

// What the tables call the function's NativeEntry.
std::string entry_name(const NativeFunction& function);

// `subgraphs` are the program's, in their order.
Source emit_source(const Backend& backend, const Graph& graph, const LoopProgram& program,
                   const std::vector<Launch>& launches, const MemoryPlan& memory,
                   const std::vector<Source>& subgraphs);

// Self-contained translation units, of a few kernels each. Adding or removing a kernel leaves most
// of them as they were.
std::vector<std::string> kernel_units(const Backend& backend, const Source& source);
// Plain C++, whatever the back end.
std::string table_unit(const Backend& backend, const Source& source);
// All of it as one.
std::string single_unit(const Backend& backend, const Source& source);

}  // namespace graphopt
