// Turns the calls that a JSON file records into the IR's functional nodes.
#include <unordered_set>
#include <utility>

#include "format/json_reader.h"
#include "frontend/late_sizes.h"
#include "frontend/mutation.h"
#include "graphopt/json.h"
#include "ir/writes.h"
#include "support/format.h"

namespace graphopt {
namespace {

// After an update whose result has other strides, PyTorch may record an _unsafe_view where no view
// is possible. Its result aliases nothing that the program can see, so a view of a copy serves.
void copy_if_not_viewable(Builder& builder, std::vector<Arg>& args, const Types& results) {
  if (!args[0].is<Value*>() || results.size() != 1 || !results[0]) return;
  Value* source = args[0].as<Value*>();
  const TensorType& type = source->type();
  if (!view_strides(type, results[0]->sizes))
    args[0] = builder.copy_as(source, contiguous_type(type.dtype, type.sizes));
}

class Importer : public CallImporter {
 public:
  explicit Importer(Graph& graph) : graph_(graph) {}

  std::vector<Value*> add(RecordedCall call) override {
    Builder builder(graph_, nullptr, call.phase, call.origin);
    if (call.op != "higher_order.auto_functionalized" &&
        call.op != "higher_order.auto_functionalized_v2")
      return add_op(builder, std::move(call));
    if (call.positional.size() != 1) fail("its one positional argument must be an op");
    return add_auto_functionalized(builder, graph_.ops().get(call.positional[0].as<Tag>().name),
                                   std::move(call.keywords), call.op.ends_with("v2"), call.results,
                                   call.origin, call.phase);
  }

  void finish() override {
    functionalize(graph_, writers_);
    verify(graph_);
  }

 private:
  std::vector<Value*> add_op(Builder& builder, RecordedCall call) {
    const Op& op = graph_.ops().get(call.op);
    std::vector<Arg> args = op.schema.bind(std::move(call.positional), std::move(call.keywords));
    if (call.binds) late_sizes_.bind(builder, {graph_, op, args}, *call.binds, call.phase);
    if (auto values = late_sizes_.without_masks(builder, {graph_, op, args}, call.results))
      return *std::move(values);
    if (op.name() == "aten._unsafe_view.default") copy_if_not_viewable(builder, args, call.results);
    Node* node = add_recorded(graph_, op, std::move(args), call.results, call.phase).first;
    node->origin = call.origin;
    if (!writes_arguments(op) || call.is_functional) return node->results();
    writers_.insert(node);
    return results_of_writer(*node);
  }

  Graph& graph_;
  LateSizes late_sizes_;
  std::unordered_set<const Node*> writers_;
};

}  // namespace

std::unique_ptr<Graph> parse_json(std::string_view text, std::shared_ptr<OpTable> ops,
                                  const std::string& file) {
  auto graph = std::make_unique<Graph>(std::move(ops));
  Importer importer(*graph);
  read_json(text, file, *graph, importer);
  return graph;
}

}  // namespace graphopt
