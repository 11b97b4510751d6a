#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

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

  // Checks the inputs.
  PlanReference for_inputs(const DLTensor* inputs, int context);
  // `check` sees the sizes before anything is planned for them.
  PlanReference obtain(
      std::vector<i64> symbols, int stage, int context,
      const std::function<void(const Sizes&)>& check = [](const Sizes&) {});

  // The host cannot read a GPU's frozen memory, so its header is kept here, by its address.
  void* header_for(const void* frozen);

 private:
  const Program& program_;
  std::mutex mutex_;
  std::list<PlanReference> recent_;
  std::map<const void*, std::vector<i64>> frozen_headers_;
};

}  // namespace graphopt::runtime
