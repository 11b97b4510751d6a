// Calls in a row on made-up inputs, by libtorch or by a compiled library.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "frontend/original.h"
#include "graphopt/abi.h"
#include "graphopt/error.h"
#include "graphopt/graph.h"

namespace graphopt {

// A tensor or a number that a caller sees.
struct Observation {
  Elements elements;
  bool is_gradient = false;
};
// By names such as "output 0" and "the gradient of 'x'".
using Observations = std::map<std::string, Observation>;

// Makes the next call, forward and backward, with new arguments and with the parameters and
// buffers as the last call left them. The graph, whose example sizes it uses, must outlive it.
using Trial = std::function<Observations()>;

// The library's guards do not admit the inputs.
class RefusedSizes : public UnsupportedError {
 public:
  using UnsupportedError::UnsupportedError;
};

// libtorch runs the graph's nodes.
Trial try_graph(const Graph& graph);
// libtorch runs the .pt2 or TorchScript file that the graph was read from.
Trial try_original(const Graph& graph, const std::filesystem::path& archive);
// The library was compiled from `graph`, from a rewrite of it, or for more sizes than it has.
// `is_archive` says that it is compared with try_original.
Trial try_library(const Graph& graph, const graphopt_library& library, bool is_archive);

// The storage of each output of a library whose inputs are all stored in it.
std::vector<std::string> run_on_stored_weights(const std::string& image);

const graphopt_library& load_for_trial(const std::string& image);

}  // namespace graphopt
