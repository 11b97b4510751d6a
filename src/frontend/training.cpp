#include "frontend/training.h"

#include <algorithm>

#include "autodiff/backward.h"
#include "autodiff/derivative.h"
#include "format/json_args.h"
#include "graphopt/builder.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Eager cannot write to an argument that needs a gradient, either.
std::vector<bool> inputs_that_can_have_gradients(const Graph& graph) {
  const std::vector<Exit> writes = graph.exits(Exit::Kind::Mutation);
  std::vector<bool> can;
  for (const Input& input : graph.inputs()) {
    const bool is_written = std::ranges::count(writes, input.value->index(), &Exit::input) > 0;
    can.push_back(autodiff::is_differentiable(input.value->type().dtype) &&
                  (input.role == Input::Role::Parameter ||
                   (input.role == Input::Role::Argument && !is_written)));
  }
  return can;
}

}  // namespace

void make_trainable(Graph& graph) {
  if (graph.has_backward) return;
  if (!graph.opset.empty()) {
    fail<UnsupportedError>(
        "--train needs the model's own graph: this one has been optimized for inference, which "
        "drops each detach\n  help: pass --train when the model's file is first read");
  }
  const std::optional<std::vector<bool>> is_frozen = autodiff::frozen_inputs(graph);
  const std::vector<bool> possible = inputs_that_can_have_gradients(graph);
  std::vector<bool> is_wanted = possible;
  for (size_t input = 0; is_frozen && input < is_wanted.size(); ++input)
    is_wanted[input] = possible[input] && !(*is_frozen)[input];
  if (std::ranges::none_of(is_wanted, std::identity())) is_wanted = possible;

  autodiff::add_backward(graph, is_wanted);
  if (graph.exits(Exit::Kind::Gradient).empty())
    fail("there is nothing to train: no output has a gradient by a parameter or an argument");
  verify(graph);
  if (!is_frozen) return;
  Json metadata = Json::parse(graph.metadata);
  Json& frozen = metadata["python"]["frozen"] = Json::array();
  for (size_t input = 0; input < is_wanted.size(); ++input) {
    if (!is_wanted[input]) frozen.push_back(input);
  }
  graph.metadata = metadata.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace graphopt
