#include "codegen/memory_plan.h"

#include <algorithm>
#include <map>

#include "codegen/held_buffers.h"

namespace graphopt {
namespace {

// In bytes. A smaller gradient finds a gap in the arena, and needs no place kept for it.
constexpr int64_t kLargeGradient = 1 << 22;

// Whether each element of `operand` is last read no later than `result` writes to its place.
bool can_overwrite(const Kernel& kernel, const Member& result, int operand) {
  if (result.computation.kind != Computation::Kind::Map || result.is_per_row) return false;
  bool is_safe = true;
  for (const Member& member : kernel.members) {
    const bool is_earlier =
        member.stage < result.stage || (member.stage == result.stage && &member <= &result);
    member.computation.for_each_node([&](const ExprNode& node) {
      if (node.kind != ExprNode::Kind::Load || node.id != operand) return;
      is_safe = is_safe && is_earlier && node.index == result.computation.target->index;
    });
  }
  return is_safe;
}

void number_held(MemoryPlan& plan, const std::vector<bool>& is_held) {
  const auto held = std::ranges::stable_partition(plan.saved, [&](int x) { return !is_held[x]; });
  for (const int buffer : held)
    plan.allocations[plan.allocation_of[buffer]].held = plan.held_count++;
  plan.saved_held_count = plan.held_count;
  for (size_t buffer = 0; buffer < is_held.size(); ++buffer) {
    if (is_held[buffer] && plan.allocations[plan.allocation_of[buffer]].held < 0)
      plan.allocations[plan.allocation_of[buffer]].held = plan.held_count++;
  }
}

}  // namespace

int64_t MemoryPlan::example_peak() const {
  std::map<int, int64_t> changes;
  for (const auto& [bytes, first, last, held, heir] : allocations) {
    changes[first] += bytes.example();
    changes[last + 1] -= bytes.example();
  }
  int64_t used = 0;
  int64_t peak = 0;
  for (const auto& [launch, change] : changes) peak = std::max(peak, used += change);
  return peak;
}

MemoryPlan plan_memory(const std::vector<Buffer>& buffers, const std::vector<Launch>& launches,
                       bool may_hold) {
  const std::vector<bool> is_held =
      may_hold ? find_held_buffers(buffers, launches) : std::vector<bool>(buffers.size());
  std::vector<Accesses> touched;
  std::vector<int> first_use(buffers.size(), -1);
  std::vector<int> last_use(buffers.size(), -1);
  for (const Launch& launch : launches) {
    touched.push_back(std::visit([](const auto& work) { return accesses(work); }, launch.work));
    for (const auto* list : {&touched.back().reads, &touched.back().writes}) {
      for (const int buffer : *list) {
        last_use[buffer] = static_cast<int>(touched.size()) - 1;
        if (first_use[buffer] < 0) first_use[buffer] = last_use[buffer];
      }
    }
  }

  MemoryPlan plan{.allocation_of = std::vector<int>(buffers.size(), -1), .has_holder = may_hold};
  const auto is_unplaced = [&](int buffer) {
    return buffers[buffer].kind == Buffer::Kind::Temporary && plan.allocation_of[buffer] < 0;
  };
  for (int now = 0; now < std::ssize(launches); ++now) {
    const auto* kernel = std::get_if<Kernel>(&launches[now].work);
    // An epilogue writes while the routine before it still runs, and may overwrite only its result.
    const bool is_epilogue = kernel != nullptr && kernel->is_epilogue;
    if (kernel != nullptr) {
      for (const Member& member : kernel->members) {
        const int result = member.buffer();
        const auto fits = [&](int buffer) {
          return (!is_epilogue ||
                  (buffer == touched[now - 1].writes.front() && first_use[buffer] == now - 1)) &&
                 buffers[buffer].elements == buffers[result].elements &&
                 buffers[buffer].bytes() == buffers[result].bytes() &&
                 can_overwrite(*kernel, member, buffer);
        };
        if (buffers[result].kind == Buffer::Kind::Gradient && first_use[result] == now) {
          for (const int buffer : touched[now].reads) {
            if (buffers[buffer].kind == Buffer::Kind::Input && last_use[buffer] == now &&
                fits(buffer))
              plan.replacements.emplace(result, buffer);
            // Such as a gradient that forward has computed but for a factor.
            const int own = plan.allocation_of[buffer];
            if (own >= 0 && !is_held[buffer] && plan.allocations[own].last == now &&
                launches[first_use[buffer]].phase == Phase::Forward &&
                buffers[result].bytes().example() >= kLargeGradient && fits(buffer) &&
                std::ranges::count(plan.allocations, buffers[result].index, &Allocation::heir) ==
                    0) {
              plan.allocations[own].heir = buffers[result].index;
              plan.allocations[own].last = static_cast<int>(launches.size()) - 1;
            }
          }
        }
        if (!member.is_stored || !is_unplaced(result) || is_held[result]) continue;
        const auto operand = std::ranges::find_if(touched[now].reads, [&](int buffer) {
          const int own = plan.allocation_of[buffer];
          return own >= 0 && !is_held[buffer] && plan.allocations[own].last == now &&
                 launches[plan.allocations[own].first].is_frozen == launches[now].is_frozen &&
                 fits(buffer);
        });
        if (operand == touched[now].reads.end() || last_use[result] == now) continue;
        plan.allocation_of[result] = plan.allocation_of[*operand];
        plan.allocations[plan.allocation_of[result]].last = last_use[result];
      }
    }
    // An empty tensor is read without ever being written.
    for (const auto* list : {&touched[now].writes, &touched[now].reads}) {
      for (const int buffer : *list) {
        if (!is_unplaced(buffer)) continue;
        plan.allocation_of[buffer] = static_cast<int>(plan.allocations.size());
        plan.allocations.push_back(
            {buffers[buffer].bytes(), is_epilogue ? now - 1 : now, last_use[buffer]});
      }
    }
  }
  for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
    if (plan.allocation_of[buffer] >= 0 &&
        launches[first_use[buffer]].phase != launches[last_use[buffer]].phase)
      plan.saved.push_back(buffer);
  }
  number_held(plan, is_held);
  return plan;
}

}  // namespace graphopt
