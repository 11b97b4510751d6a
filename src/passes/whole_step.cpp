#include "passes/whole_step.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "format/optimizer.h"
#include "graphopt/passes.h"
#include "passes/update_formulas.h"
#include "runtime/program.h"
#include "support/format.h"

namespace graphopt {
namespace {

using ops::Var;

// Places in the graph's order, each given as the number of nodes before it.
class Places {
 public:
  // All of forward must come before backward.
  explicit Places(Graph& graph) : graph_(graph), nodes_(graph.nodes()) {
    std::unordered_map<const Value*, const Value*> sources;
    for (size_t after = 1; const Node* node : nodes_) {
      if (node->phase == Phase::Forward) backward_start_ = after;
      if (node->phase == Phase::Forward || node->is_opaque) last_library_call_ = after;
      // A view or a cast is computed where it is used, so its users read its source too.
      const Value* source = nullptr;
      for (const Value* operand : node->operands()) {
        source = sources.contains(operand) ? sources.at(operand) : operand;
        last_reads_[source] = after;
      }
      const bool forwards = node->is_view() || node->op().traits.copy;
      for (const Value* result : node->results()) {
        definitions_[result] = after;
        if (forwards && node->operands().size() == 1) sources[result] = source;
      }
      ++after;
    }
  }

  [[nodiscard]] size_t backward_start() const { return backward_start_; }
  [[nodiscard]] size_t after_last_library_call() const { return last_library_call_; }
  [[nodiscard]] size_t end() const { return nodes_.size(); }
  [[nodiscard]] size_t after_definition(const Value* value) const {
    return definitions_.contains(value) ? definitions_.at(value) : 0;
  }
  [[nodiscard]] size_t after_last_read(const Value* input) const {
    return last_reads_.contains(input) ? last_reads_.at(input) : 0;
  }

  // What is built later at one place comes later.
  [[nodiscard]] Builder builder_at(size_t place, const Value& neighbour) const {
    Builder builder(graph_, place < end() ? nodes_[place] : nullptr, Phase::Forward,
                    {.source = "optimizer"});
    builder.set_device(neighbour.type().device);
    return builder;
  }

 private:
  Graph& graph_;
  std::vector<Node*> nodes_;
  size_t backward_start_ = 0;
  size_t last_library_call_ = 0;
  std::unordered_map<const Value*, size_t> definitions_, last_reads_;
};

class StepMaker {
 public:
  explicit StepMaker(Graph& graph) : graph_(graph), optimizer_(read_optimizer(graph)) {
    for (const Input& input : graph.inputs()) inputs_[input.label] = input.value;
  }

  void run() {
    for (Node* node : graph_.nodes()) {
      if (node->phase == Phase::Backward) graph_.move(*node, nullptr);
    }
    const Places places(graph_);
    for (Node* node : graph_.nodes()) node->phase = Phase::Forward;
    replace_tangent(places);
    const std::vector<Trained> trained = take_gradients();
    Value* factor = optimizer_.max_grad_norm ? clip(trained, places) : nullptr;
    std::vector<Value*> counts;
    for (const Trained& each : trained) {
      if (Value* count = update(each, factor, places)) counts.push_back(count);
    }
    // Together at the end, the counts share a few kernels instead of taking one each.
    for (Value* count : counts) {
      Builder builder = places.builder_at(places.end(), *count);
      write(count, Var(builder, count) + 1.0);
    }
    graph_.has_backward = false;
    eliminate_dead_code(graph_);
  }

 private:
  struct Trained {
    Value* parameter;
    Value* current;  // differs from that if the model itself writes to the parameter
    Value* gradient;
    size_t group;
  };

  [[nodiscard]] Value* input(const std::string& label) const {
    if (!inputs_.contains(label)) fail("the optimizer needs an input '{}'", label);
    return inputs_.at(label);
  }

  [[nodiscard]] Value* input(const std::string& label, const TensorType& type) const {
    Value* found = input(label);
    if (found->type().dtype != type.dtype || found->type().sizes != type.sizes)
      fail("the optimizer needs '{}' as {}, not {}", label, type, found->type());
    return found;
  }

  void write(const Value* input, Value* value) {
    graph_.add_exit({Exit::Kind::Mutation, Phase::Forward, value, input->index()});
  }

  void replace_tangent(const Places& places) {
    if (graph_.tangents().size() != 1 || graph_.tangents()[0].value->type().rank() != 0)
      fail("a graph with an optimizer must have one tangent, which is that of a 0-dim loss");
    Value* tangent = graph_.tangents()[0].value;
    Builder builder = places.builder_at(places.backward_start(), *tangent);
    graph_.replace_uses(
        tangent, builder.call("aten.scalar_tensor", {1.0}, {{"dtype", tangent->type().dtype}}));
    graph_.remove_tangents();
  }

  // A parameter without a gradient is left alone, as in eager.
  std::vector<Trained> take_gradients() {
    std::map<int, Value*> gradients;
    std::map<int, Value*> written;
    std::vector<Exit> kept;
    for (Exit exit : graph_.exits()) {
      exit.phase = Phase::Forward;
      if (exit.kind == Exit::Kind::Mutation) written[exit.input] = exit.value;
      if (exit.kind == Exit::Kind::Gradient) {
        gradients[exit.input] = exit.value;
      } else {
        kept.push_back(exit);
      }
    }
    graph_.replace_exits(kept);

    std::vector<Trained> trained;
    for (size_t group = 0; group < optimizer_.groups.size(); ++group) {
      for (const std::string& label : optimizer_.groups[group].parameters) {
        Value* parameter = input(label);
        const int index = parameter->index();
        if (const auto gradient = gradients.extract(index)) {
          trained.push_back({parameter, written.contains(index) ? written[index] : parameter,
                             gradient.mapped(), group});
        }
      }
    }
    return trained;
  }

  // Each norm is taken while its gradient is still in cache.
  Value* clip(const std::vector<Trained>& trained, const Places& places) {
    if (trained.empty()) return nullptr;
    Builder last = places.builder_at(places.end(), *trained.front().parameter);
    std::vector<Var> norms;
    for (const Trained& each : trained) {
      const size_t place =
          std::max(places.after_definition(each.gradient), places.backward_start());
      Builder builder = places.builder_at(place, *each.gradient);
      norms.emplace_back(last, norm_of({builder, each.gradient}));
    }
    return clipping_factor(norms, optimizer_.max_grad_norm.value());
  }

  // Returns the input that counts the parameter's steps, if it has one.
  Value* update(const Trained& each, Value* factor, const Places& places) {
    // A call into another library may fail, and a step that fails must have written nothing.
    const size_t earliest =
        std::max({places.after_definition(each.gradient), places.after_definition(each.current),
                  places.after_last_read(each.parameter), places.after_last_library_call()});
    Builder builder =
        places.builder_at(factor != nullptr ? places.end() : earliest, *each.parameter);
    const Var gradient(builder, each.gradient);
    const Var rates(builder, input(runtime::kLearningRates,
                                   contiguous_type(DType::F64, {std::ssize(optimizer_.groups)})));
    const std::string& label = graph_.inputs()[each.parameter->index()].label;
    const auto state = [&](std::string_view name, const TensorType& type) {
      return Var(builder, input(fmt::format("optimizer.{}.{}", label, name), type));
    };
    const Update result =
        build_update(optimizer_.groups[each.group],
                     {{builder, each.current},
                      factor != nullptr ? scaled_by(gradient, {builder, factor}) : gradient,
                      rates("aten.select.int", {0, static_cast<int64_t>(each.group)}),
                      state});
    for (const auto& [part, value] : result.state) write(part, value);
    write(each.parameter, result.parameter);
    return result.count;
  }

  Graph& graph_;
  Optimizer optimizer_;
  std::map<std::string, Value*> inputs_;  // by label
};

}  // namespace

void drop_unused_gradients(Graph& graph) {
  std::set<std::string> trained;
  const Optimizer optimizer = read_optimizer(graph);
  for (const Optimizer::Group& group : optimizer.groups)
    trained.insert(group.parameters.begin(), group.parameters.end());
  std::vector<Exit> exits = graph.exits();
  std::erase_if(exits, [&](const Exit& exit) {
    return exit.kind == Exit::Kind::Gradient && !trained.contains(graph.inputs()[exit.input].label);
  });
  graph.replace_exits(exits);
  eliminate_dead_code(graph);
}

void make_whole_step(Graph& graph) { StepMaker(graph).run(); }

}  // namespace graphopt
