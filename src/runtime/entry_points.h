#pragma once

#include <deque>
#include <vector>

#include "runtime/plan_cache.h"

namespace graphopt::runtime {

// An entry point's programs, their plans, and the ports that they have in common.
class OpenEntryPoint {
 public:
  // `weights` is as in graphopt_library.
  OpenEntryPoint(const EntryPoint& entry, const void* const* weights);
  OpenEntryPoint(const OpenEntryPoint&) = delete;
  OpenEntryPoint& operator=(const OpenEntryPoint&) = delete;

  PlanReference prepare(const DLTensor* inputs);
  // Null if none of its programs filled that arena.
  PlanReference resume(const ArenaHeader& header);

  graphopt_library abi{};  // without its functions

 private:
  std::deque<PlanCache> cases_;
  std::vector<graphopt_port> inputs_, outputs_, tangents_, gradients_;
};

}  // namespace graphopt::runtime
