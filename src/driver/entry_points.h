// The graphs of one library, and the weights and the state that they share by name.
#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt {

inline constexpr const char* kOnlyEntryPoint = "forward";

struct EntryPoint {
  std::string name;
  Graph* graph = nullptr;
  std::vector<Graph*> cases;      // for sizes that `graph` refuses
  std::filesystem::path archive;  // the .pt2 or TorchScript file that it was read from, or empty
};

// Gives each one the stored weights of the others, so that each weight is held once.
// Throws if a name has two types or two values.
void share_weights(const std::vector<EntryPoint>& entries);

// Whether another entry point may write a parameter or a buffer that `entry` only reads.
bool reads_others_state(const EntryPoint& entry, const std::vector<EntryPoint>& entries);

// The rest are for optimized graphs.

// Throws if a graph holds a constant copy of one of these.
std::set<std::string> state_labels(const std::vector<EntryPoint>& entries);

// Each entry point's inputs in turn.
std::vector<Input> all_inputs(const std::vector<EntryPoint>& entries);

// A graph with nothing but the stored weights, each once.
std::unique_ptr<Graph> gather_weights(const std::vector<EntryPoint>& entries);

}  // namespace graphopt
