#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "runtime/frozen_keys.h"
#include "runtime/plan.h"

namespace graphopt::runtime {

struct ReleasePlan {
  void operator()(const Plan* plan) const { plan->release(); }
};
using PlanReference = std::unique_ptr<const Plan, ReleasePlan>;

// One program's most recently used plans. It must outlive their runs.
class PlanCache {
 public:
  explicit PlanCache(const Program& program) : program_(program) {}

  [[nodiscard]] const Program& program() const { return program_; }
  // They are the same at all sizes.
  const FrozenKeys& frozen_keys(const Sizes& sizes);

  // Checks the inputs.
  PlanReference for_inputs(const DLTensor* inputs, int context);
  // `check` sees the sizes before anything is planned for them.
  PlanReference obtain(
      std::vector<i64> symbols, int stage, int context,
      const std::function<void(const Sizes&)>& check = [](const Sizes&) {});

  // The host cannot read a GPU's frozen memory, so its header is kept here, by its address.
  void* header_for(const void* frozen);

 private:
  [[nodiscard]] PlanReference find(const std::vector<i64>& symbols, int stage, int context);

  const Program& program_;
  std::once_flag has_frozen_keys_;
  std::optional<FrozenKeys> frozen_keys_;
  std::mutex mutex_;
  std::list<PlanReference> recent_;
  std::map<const void*, std::vector<i64>> frozen_headers_;
};

}  // namespace graphopt::runtime
