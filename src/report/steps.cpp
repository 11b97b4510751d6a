#include <algorithm>
#include <map>
#include <unordered_set>

#include "codegen/launch_cost.h"
#include "report/page.h"
#include "support/format.h"

namespace graphopt::report {
namespace {

// The roots, and the nodes that have no step of their own and are computed inside theirs.
std::vector<const Node*> with_inlined(std::vector<const Node*> nodes,
                                      const std::unordered_set<const Node*>& stored) {
  std::erase(nodes, nullptr);
  std::unordered_set<const Node*> seen;
  std::erase_if(nodes, [&](const Node* node) { return !seen.insert(node).second; });
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const Value* operand : nodes[i]->operands()) {
      const Node* producer = operand->producer();
      if (producer != nullptr && !stored.contains(producer) && seen.insert(producer).second)
        nodes.push_back(producer);
    }
  }
  return nodes;
}

}  // namespace

void add_steps(Details& details, const LoopProgram& program, const std::vector<Launch>& launches,
               const MemoryPlan& memory, const std::vector<int>& kernel_of) {
  std::unordered_set<const Node*> stored;
  std::multimap<int, const Node*> writers;
  for (const Step& step : program.steps) {
    stored.insert(step.node);
    if (const auto* computation = std::get_if<Computation>(&step.work))
      writers.emplace(computation->buffer(), step.node);
  }
  for (const Launch& launch : launches) {
    const size_t index = details.steps.size();
    StepView& view =
        details.steps.emplace_back(StepView{.phase = launch.phase, .source = kernel_of.at(index)});
    std::vector<const Node*> roots = {launch.node};
    if (const auto* kernel = std::get_if<Kernel>(&launch.work)) {
      view.name = fmt::format("kernel_{}", view.source);
      for (const Member& member : kernel->members) {
        for (auto [writer, end] = writers.equal_range(member.buffer()); writer != end; ++writer)
          roots.push_back(writer->second);
      }
    } else {
      view.name = std::get<RoutineCall>(launch.work).name();
    }
    view.nodes = with_inlined(std::move(roots), stored);
    const LaunchCost cost = cost_of(launch, program.buffers);
    view.flops = cost.flops.example();
    view.moved_bytes = cost.bytes.example();
  }
  for (const auto& [bytes, first, last, held, heir] : memory.allocations) {
    for (int step = first; step <= last; ++step)
      details.steps.at(step).live_bytes += bytes.example();
  }
}

}  // namespace graphopt::report
