// Reads the graph format of docs/format.md. What a recorded call becomes is left to the front end.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "graphopt/builder.h"

namespace graphopt {

// A node as the file has it, with its operands looked up.
struct RecordedCall {
  std::string op;
  std::vector<Arg> positional;
  Keywords keywords;
  Types results;
  Origin origin;
  Phase phase = Phase::Forward;
  std::optional<Sym> binds;    // a size that the call finds in its operands' data
  bool is_functional = false;  // it returns the new values of the arguments that its op writes
};

class CallImporter {
 public:
  virtual ~CallImporter() = default;

  // Adds nodes for the call, and returns a value or null for each recorded result.
  virtual std::vector<Value*> add(RecordedCall call) = 0;
  // Called once the graph has all its nodes and exits.
  virtual void finish() = 0;
};

// Fills the empty `graph`. Errors start with "file:line".
void read_json(std::string_view text, const std::string& file, Graph& graph,
               CallImporter& importer);

}  // namespace graphopt
