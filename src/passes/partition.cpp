// Each forward value is an edge whose capacity is the cost of saving it. What cannot be recomputed
// hangs from the source, and what backward uses leads to the sink.
#include "passes/partition.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_set>
#include <utility>

#include "graphopt/builder.h"
#include "graphopt/passes.h"
#include "ir/consumers.h"
#include "passes/min_cut.h"
#include "passes/recomputation.h"
#include "support/format.h"

namespace graphopt {
namespace {

using Values = std::unordered_set<const Value*>;

// The values whose memory may change before backward runs: the inputs that forward overwrites, and
// the outputs that the caller is free to write to.
Values unstable_values(const Graph& graph, const std::vector<bool>& may_save_output) {
  Values unstable;
  const std::vector<Exit> outputs = graph.exits(Exit::Kind::Output);
  for (const Exit& output : outputs) {
    if (const Value* base = output.value->base(); base->producer() != nullptr && output.input < 0)
      unstable.insert(base);
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (may_save_output.at(i)) unstable.erase(outputs[i].value->base());
  }
  for (const Exit& mutation : graph.exits(Exit::Kind::Mutation)) {
    if (mutation.phase == Phase::Forward) unstable.insert(graph.inputs()[mutation.input].value);
  }
  return unstable;
}

// Backward gets a copy of each unstable value, which forward makes as soon as it has that value.
void save_copies(Graph& graph, const Values& unstable) {
  for (Value* saved : graph.saved()) {
    if (!unstable.contains(saved)) continue;
    Node* position = nullptr;
    if (saved->producer() != nullptr) {
      position = graph.next(*saved->producer());
    } else if (graph.node_count() > 0) {
      position = graph.nodes().front();
    }
    Value* copy = Builder(graph, position, Phase::Forward, {}).copy_as(saved, saved->type());
    copy->producer()->has_recorded_types = true;
    copy->set_type(saved->type());
    const auto copied = [&](Value* value) { return value == saved ? copy : value; };
    for (Node* user : std::vector(saved->users())) {
      if (user->phase == Phase::Backward) replace_operands(graph, user, copied);
    }
    if (!saved->exits().empty()) replace_operands(graph, nullptr, copied);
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
  Partitioner(Graph& graph, const Values& unstable)
      : graph_(graph), consumers_(graph), unstable_(unstable) {}

  void run(double memory_budget) {
    const int64_t usual_bytes = choose();
    if (memory_budget < 1) fit(memory_budget * static_cast<double>(usual_bytes));
    Recomputation recomputation(graph_,
                                [&](const Value& value) { return reaches_sink_[before(&value)]; });
    const auto supply = [&](Node* user) {
      replace_operands(graph_, user,
                       [&](Value* value) { return recomputation.in_backward(value, user); });
    };
    for (Node* node : graph_.nodes()) {
      if (node->phase == Phase::Backward) supply(node);
    }
    supply(nullptr);
  }

 private:
  static int before(const Value* value) { return 2 * value->id(); }
  static int after(const Value* value) { return 2 * value->id() + 1; }

  static bool must_recompute(const Value& value) {
    const Node* node = value.producer();
    return node != nullptr && node->origin.is_recomputed && node->is_pure();
  }

  [[nodiscard]] bool can_recompute(const Value& value) const {
    const Node* node = value.producer();
    if (node == nullptr || !node->is_pure()) return false;
    if (node->is_view()) return true;
    if (node->origin.is_saved_by_policy) return false;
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
    if (must_recompute(value)) return FlowNetwork::kUncuttable;
    if (unstable_.contains(&value)) return 2 * bytes + 1;
    if (value.producer() == nullptr) return 0;
    if (value.producer()->is_view()) return FlowNetwork::kUncuttable;
    return price_ || is_stored_anyway(value) ? bytes : 2 * bytes;
  }

  [[nodiscard]] int64_t cost_of_recomputing(const Value& value) const {
    const Node* node = value.producer();
    if (must_recompute(value)) return 0;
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

  Graph& graph_;
  ConsumerAnalysis consumers_;
  const Values& unstable_;
  std::optional<double> price_;  // of a unit of work, in saved bytes; without it, time comes first
  std::vector<bool> reaches_sink_;
};

}  // namespace

std::vector<bool> saved_outputs(const Graph& graph) {
  Values storages;
  for (Value* saved : graph.saved()) storages.insert(saved->base());
  std::vector<bool> are_saved;
  for (const Exit& output : graph.exits(Exit::Kind::Output))
    are_saved.push_back(storages.contains(output.value->base()));
  return are_saved;
}

void partition(Graph& graph, double memory_budget) {
  partition(graph, memory_budget, saved_outputs(graph));
}

void partition(Graph& graph, double memory_budget, const std::vector<bool>& may_save_output) {
  if (!(memory_budget >= 0 && memory_budget <= 1))
    fail("the memory budget must be from 0 to 1, not {}", memory_budget);
  if (!graph.has_backward) return;
  // With the phases apart, whatever backward inserts comes after all of forward.
  for (Node* node : graph.nodes()) {
    if (node->phase == Phase::Backward) graph.move(*node, nullptr);
  }
  recompute_checkpoints(graph);

  eliminate_dead_code(graph);
  const Values unstable = unstable_values(graph, may_save_output);
  Partitioner(graph, unstable).run(memory_budget);
  eliminate_dead_code(graph);
  save_copies(graph, unstable);
}

}  // namespace graphopt
