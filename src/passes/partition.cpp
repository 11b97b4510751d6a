// Each forward value is an edge whose capacity is the cost of saving it. What cannot be recomputed
// hangs from the source, and what backward uses leads to the sink.
#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "ir/consumers.h"
#include "passes/min_cut.h"
#include "support/format.h"

namespace graphopt {
namespace {

// Inputs are overwritten when forward ends, so backward gets a copy of the old value.
void save_overwritten_inputs(Graph& graph) {
  for (const Exit& mutation : graph.exits(Exit::Kind::Mutation)) {
    Value* input = graph.inputs()[mutation.input].value;
    if (mutation.phase != Phase::Forward) continue;
    Value* copy = nullptr;
    const auto old_value = [&](Value* value) {
      if (value != input) return value;
      if (copy == nullptr) {
        const std::vector<Node*> nodes = graph.nodes();
        copy = Builder(graph, nodes.empty() ? nullptr : nodes.front(), Phase::Forward, {})
                   .copy_as(input, input->type());
        copy->producer()->has_recorded_types = true;
        copy->set_type(input->type());
      }
      return copy;
    };
    for (Node* user : std::vector(input->users())) {
      if (user->phase == Phase::Forward) continue;
      std::vector<Arg> args = user->args();
      for (Arg& arg : args) arg = arg.map_values(old_value);
      graph.set_args(*user, std::move(args));
    }
    for (const int exit : std::vector(input->exits())) {
      if (graph.exits()[exit].phase == Phase::Backward)
        graph.set_exit_value(exit, old_value(input));
    }
  }
}

constexpr int64_t kLargestCost = int64_t{1} << 40;

int64_t example_bytes(const Value& value) {
  return std::min(example_elements(value) * byte_size(value.type().dtype), kLargestCost);
}

// The time that a node takes, in bytes moved.
double work(const Node& node) {
  constexpr double kProductsPerByte = 8;
  std::vector<double> sizes;
  double bytes = 0;
  for (const std::vector<Value*>& values : {node.operands(), node.results()}) {
    for (const Value* value : values) {
      if (value == nullptr) continue;
      sizes.push_back(static_cast<double>(example_elements(*value)));
      bytes += static_cast<double>(example_bytes(*value));
    }
  }
  if (node.fuses_operands() || sizes.size() < 3) return bytes;
  // Exact for a product of matrices, and of the right order for convolutions and attention.
  std::ranges::sort(sizes, std::greater());
  return bytes + std::sqrt(sizes[0] * sizes[1] * sizes[2]) / kProductsPerByte;
}

class Partitioner {
 public:
  explicit Partitioner(Graph& graph)
      : graph_(graph),
        consumers_(graph),
        is_overwritten_(graph.inputs().size()),
        recomputed_(graph.value_count()) {
    for (const Exit& mutation : graph.exits(Exit::Kind::Mutation)) {
      if (mutation.phase == Phase::Forward) is_overwritten_[mutation.input] = true;
    }
  }

  void run(double memory_budget) {
    const int64_t usual_bytes = choose();
    if (memory_budget < 1) fit(memory_budget * static_cast<double>(usual_bytes));
    for (Node* node : graph_.nodes()) {
      if (node->phase == Phase::Forward) continue;
      std::vector<Arg> args = node->args();
      for (Arg& arg : args)
        arg = arg.map_values([&](Value* value) { return in_backward(value, node); });
      graph_.set_args(*node, std::move(args));
    }
    for (int exit = 0; exit < std::ssize(graph_.exits()); ++exit) {
      if (graph_.exits()[exit].phase == Phase::Backward) {
        graph_.set_exit_value(exit, in_backward(graph_.exits()[exit].value, nullptr));
      }
    }
  }

 private:
  static int before(const Value* value) { return 2 * value->id(); }
  static int after(const Value* value) { return 2 * value->id() + 1; }

  [[nodiscard]] bool can_recompute(const Value& value) const {
    const Node* node = value.producer();
    if (node == nullptr || !node->is_pure()) return false;
    if (node->is_view()) return true;
    if (!node->is_pointwise() || node->results().size() > 1) return false;
    // It would take a kernel of its own in backward, for what forward has in memory.
    return !(consumers_.of(value, Phase::Forward).broadcast && !node->operands().empty());
  }

  // Writing it again in backward is worth saving nothing at all, but not saving something else.
  [[nodiscard]] int64_t cost_of_storing_again(const Value& value) const {
    const bool is_stored_twice = consumers_.of(value, Phase::Forward).need_memory &&
                                 consumers_.of(value, Phase::Backward).need_memory;
    if (!is_stored_twice || price_) return 0;
    // A weight's cast would be a pass of its own. Other operands are about to be read anyway.
    const bool converts_input =
        std::ranges::any_of(value.producer()->operands(), [&](Value* operand) {
          return consumers_.base(operand)->producer() == nullptr &&
                 example_elements(*operand) >= example_elements(value);
        });
    return converts_input ? FlowNetwork::kUncuttable : example_bytes(value) * 2 / 5;
  }

  [[nodiscard]] bool is_stored_anyway(const Value& value) const {
    const Node& node = *value.producer();
    const Consumers& forward = consumers_.of(value, Phase::Forward);
    if (!node.is_pointwise() || forward.need_memory || forward.broadcast) return true;
    // A function of one tensor is cheaper to repeat for each consumer than to store.
    const auto streams = std::ranges::count_if(node.operands(), [&](Value* operand) {
      return example_elements(*consumers_.base(operand)) >= example_elements(value);
    });
    return forward.count > 1 && streams > 1;
  }

  // The bytes that saving the value adds to what is written and read.
  [[nodiscard]] int64_t cost(const Value& value) const {
    const int64_t bytes = example_bytes(value);
    if (value.producer() == nullptr) {
      return value.kind() == Value::Kind::Input && is_overwritten_[value.index()] ? 2 * bytes + 1
                                                                                  : 0;
    }
    if (value.producer()->is_view()) return FlowNetwork::kUncuttable;
    return price_ || is_stored_anyway(value) ? bytes : 2 * bytes;
  }

  [[nodiscard]] int64_t cost_of_recomputing(const Value& value) const {
    const Node* node = value.producer();
    if (can_recompute(value)) return cost_of_storing_again(value);
    if (!price_ || node == nullptr || !node->is_pure() ||
        (node->is_opaque && !node->op().decompose))
      return FlowNetwork::kUncuttable;
    return static_cast<int64_t>(std::min(*price_ * work(*node), static_cast<double>(kLargestCost)));
  }

  // Finds the highest price of time at which the saved bytes are within the limit.
  void fit(double most_bytes) {
    constexpr int kHalvings = 14;
    double low = -24;
    double high = 8;
    for (int i = 0; i < kHalvings; ++i) {
      const double middle = (low + high) / 2;
      price_ = std::exp2(middle);
      (static_cast<double>(choose()) <= most_bytes ? low : high) = middle;
    }
    price_ = std::exp2(low);
    choose();
  }

  // Returns the bytes saved, other than inputs'.
  int64_t choose() {
    const int source = 2 * static_cast<int>(graph_.value_count());
    const int sink = source + 1;
    FlowNetwork network(sink + 1);
    std::vector<const Value*> results;
    const auto add = [&](const Value* value) {
      network.connect(before(value), after(value), cost(*value));
      const int64_t recomputing = cost_of_recomputing(*value);
      if (recomputing > 0) network.connect(source, before(value), recomputing);
      if (recomputing == FlowNetwork::kUncuttable) return;
      for (const Value* operand : value->producer()->operands()) {
        network.connect(after(operand), before(value), FlowNetwork::kUncuttable);
      }
    };
    for (const Input& input : graph_.inputs()) add(input.value);
    for (const Node* node : graph_.nodes()) {
      for (const Value* result : node->results()) {
        if (result != nullptr && node->phase == Phase::Forward) add(results.emplace_back(result));
      }
    }
    for (const Value* saved : graph_.saved())
      network.connect(after(saved), sink, FlowNetwork::kUncuttable);
    reaches_sink_ = network.cut(source, sink);
    int64_t bytes = 0;
    for (const Value* value : results) {
      if (reaches_sink_[after(value)] && !reaches_sink_[before(value)])
        bytes += example_bytes(*value);
    }
    return bytes;
  }

  [[nodiscard]] bool needs_recomputing(const Value* value) const {
    return value->phase() == Phase::Forward && value->producer() != nullptr &&
           reaches_sink_[before(value)] && recomputed_[value->id()] == nullptr;
  }

  [[nodiscard]] Value* current(Value* value) const {
    const bool is_old = std::cmp_less(value->id(), recomputed_.size());
    return is_old && recomputed_[value->id()] != nullptr ? recomputed_[value->id()] : value;
  }

  // Recomputes the value just before its first user, unless it is saved.
  Value* in_backward(Value* value, Node* user) {
    std::vector<Value*> stack = {value};
    while (!stack.empty()) {
      const Value* top = stack.back();
      if (!needs_recomputing(top)) {
        stack.pop_back();
        continue;
      }
      const Node& original = *top->producer();
      const size_t height = stack.size();
      std::ranges::copy_if(original.operands(), std::back_inserter(stack),
                           [&](const Value* v) { return needs_recomputing(v); });
      if (stack.size() == height) repeat(original, user);
    }
    return current(value);
  }

  void repeat(const Node& original, Node* user) {
    std::vector<Arg> args = original.args();
    for (Arg& arg : args) arg = arg.map_values([&](Value* value) { return current(value); });
    Node* copy = graph_.insert(user, original.op(), std::move(args), original.result_types(),
                               Phase::Backward);
    copy->origin = original.origin;
    copy->is_opaque = original.is_opaque;
    copy->has_recorded_types = original.has_recorded_types;
    for (const Value* result : original.results()) {
      if (result == nullptr) continue;
      recomputed_[result->id()] = copy->result(result->index());
      recomputed_[result->id()]->set_name(result->name());
    }
  }

  Graph& graph_;
  ConsumerAnalysis consumers_;
  std::vector<bool> is_overwritten_;
  std::optional<double> price_;  // of a unit of work, in saved bytes; without it, time comes first
  std::vector<bool> reaches_sink_;
  std::vector<Value*> recomputed_;
};

}  // namespace

void partition(Graph& graph, double memory_budget) {
  if (!(memory_budget >= 0 && memory_budget <= 1))
    fail("the memory budget must be from 0 to 1, not {}", memory_budget);
  if (!graph.has_backward) return;
  // With the phases apart, whatever backward inserts comes after all of forward.
  for (Node* node : graph.nodes()) {
    if (node->phase == Phase::Backward) graph.move(*node, nullptr);
  }
  Partitioner(graph).run(memory_budget);
  eliminate_dead_code(graph);
  save_overwritten_inputs(graph);
}

}  // namespace graphopt
