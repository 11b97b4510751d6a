#include "passes/contiguous_ports.h"

#include "graphopt/builder.h"

namespace graphopt {

void make_ports_contiguous(Graph& graph) {
  const auto contiguous = [](const Value* value) {
    return contiguous_type(value->type().dtype, value->type().sizes);
  };
  for (int exit = 0; exit < std::ssize(graph.exits()); ++exit) {
    Value* output = graph.exits()[exit].value;
    graph.set_exit_value(exit, Builder(graph, Phase::Forward).copy_as(output, contiguous(output)));
  }
  for (const Input& input : graph.inputs()) {
    const TensorType recorded = input.value->type();
    input.value->set_type(contiguous(input.value));
    if (!input.value->is_used() || recorded == input.value->type()) continue;
    Value* copy = Builder(*graph.nodes().front()).copy_as(input.value, recorded);
    copy->set_type(recorded);
    copy->producer()->has_recorded_types = true;
    std::vector<Arg> args = copy->producer()->args();
    graph.replace_uses(input.value, copy);
    graph.set_args(*copy->producer(), std::move(args));
  }
}

}  // namespace graphopt
