#include "runtime/plan_cache.h"

#include <algorithm>

#include "runtime/guards.h"

namespace graphopt::runtime {

PlanReference PlanCache::for_inputs(const DLTensor* inputs, int context) {
  return obtain(read_symbols(program_, inputs), 0, context, [&](const Sizes& sizes) {
    for (int i = 0; i < program_.inputs.count; ++i)
      check_tensor(program_, sizes, program_.inputs[i], inputs[i], "input ");
  });
}

PlanReference PlanCache::find(const std::vector<i64>& symbols, int stage, int context) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(recent_, [&](const PlanReference& plan) {
    return plan->context() == context && plan->sizes().stage == stage &&
           plan->sizes().symbols == symbols;
  });
  if (found == recent_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, found);
  (*found)->retain();
  return PlanReference(found->get());
}

// Planning holds no lock, so that other threads' calls go on. Two may then plan the same sizes.
PlanReference PlanCache::obtain(std::vector<i64> symbols, int stage, int context,
                                const std::function<void(const Sizes&)>& check) {
  constexpr size_t kMostPlans = 64;
  if (PlanReference found = find(symbols, stage, context)) {
    check(found->sizes());
    return found;
  }
  Sizes sizes(program_, std::move(symbols), stage);
  check(sizes);
  check_symbols(program_, sizes);
  PlanReference plan(new Plan(program_, std::move(sizes), context, *this));
  const std::scoped_lock lock(mutex_);
  recent_.emplace_front(plan.get())->retain();
  if (recent_.size() > kMostPlans) recent_.pop_back();
  return plan;
}

const FrozenKeys& PlanCache::frozen_keys(const Sizes& sizes) {
  std::call_once(has_frozen_keys_, [&] { frozen_keys_.emplace(program_, sizes); });
  return frozen_keys_.value();
}

void* PlanCache::header_for(const void* frozen) {
  const std::scoped_lock lock(mutex_);
  const size_t words = (sizeof(ArenaHeader) / sizeof(i64)) + program_.symbols.count;
  return frozen_headers_.try_emplace(frozen, words).first->second.data();
}

}  // namespace graphopt::runtime
