#include "driver/stages.h"

#include "graphopt/builder.h"
#include "support/format.h"

namespace graphopt {

std::vector<std::string> stage_names() {
  std::vector<std::string> names = pass_names();
  names.insert(names.end(), {"lower", "fuse", "plan", "emit", "build", "verify"});
  return names;
}

void Stages::pass(const char* name, Graph& graph, const std::function<void(Graph&)>& edit) {
  run(name, [&] {
    edit(graph);
    try {
      verify(graph);
    } catch (const Error& error) {
      fail<InternalError>("the pass '{}' broke the graph: {}", name, error.what());
    }
    return true;
  });
  if (options_.after_pass) options_.after_pass(name, graph);
}

}  // namespace graphopt
