// A compiler of your own: graphopt with one more pass, which turns a division by a number into a
// multiplication, in forward and in backward.
#include <iostream>

#include "graphopt/builder.h"
#include "graphopt/compile.h"
#include "graphopt/error.h"

namespace {

int64_t multiply_by_reciprocals(graphopt::Graph& graph) {
  int64_t sites = 0;
  for (graphopt::Node* node : graph.nodes()) {
    const graphopt::Call call = node->call();
    if (node->op().name() != "aten.div.Tensor" || !call.arg("other").is_number()) continue;
    graphopt::Builder builder(*node);
    const graphopt::Real reciprocal = 1.0 / call.real("other");
    graph.replace_uses(node->result(),
                       builder.call("aten.mul.Tensor", {call.arg("self"), reciprocal}));
    ++sites;
  }
  return sites;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw graphopt::InputError("usage: own_pass INPUT OUT.so");
  graphopt::CompileOptions options;
  options.rules.emplace().add_pass("reciprocals", multiply_by_reciprocals);
  std::cout << summarize(graphopt::compile_file(argv[1], argv[2], options));
  return 0;
} catch (const graphopt::Error& error) {
  std::cerr << "error: " << error.what() << '\n';
  return static_cast<int>(error.kind());
}
