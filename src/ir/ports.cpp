#include "ir/ports.h"

#include "support/format.h"

namespace graphopt {
namespace {

// Graph's public interface, which plugins use, can only add to these lists.
template <class T>
void clear(const std::vector<T>& list) {
  const_cast<std::vector<T>&>(list).clear();  // NOLINT(cppcoreguidelines-pro-type-const-cast)
}

}  // namespace

void replace_exits(Graph& graph, const std::vector<Exit>& exits) {
  for (const Exit& exit : graph.exits()) clear(exit.value->exits());
  clear(graph.exits());
  for (const Exit& exit : exits) graph.add_exit(exit);
}

void remove_tangents(Graph& graph) {
  for (const Tangent& tangent : graph.tangents())
    invariant(!tangent.value->is_used(), "that a removed tangent is unused");
  clear(graph.tangents());
}

}  // namespace graphopt
