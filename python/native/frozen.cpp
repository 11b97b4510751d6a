#include "frozen.h"

namespace graphopt::python {

c10::Storage FrozenWeights::current(const Library& library, const Plan& plan,
                                    const std::vector<at::Tensor>& inputs, graphopt_call call,
                                    c10::Device device) {
  const Ports ports = library.inputs();

  const std::scoped_lock lock(mutex_);
  bool is_current = plan.get() == plan_.get();
  for (size_t i = 0, next = 0; is_current && i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_FROZEN)) continue;
    std::optional<Watch>& watch = watches_[next++];
    is_current = inputs[i].defined() ? watch && watch->is_unchanged(inputs[i]) : !watch;
  }
  if (is_current) return memory_;

  plan_.reset();
  watches_.clear();
  memory_ = {};  // so that the pool can hand it out again
  memory_ = new_storage(plan->frozen_bytes, device);
  call.frozen = memory_.mutable_data();
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_FROZEN)) continue;
    watches_.emplace_back();
    if (inputs[i].defined()) watches_.back().emplace(inputs[i]);
  }
  library.freeze(plan, call);
  plan_ = library.prepare(call.inputs);  // held, so that no later plan has its address
  return memory_;
}

}  // namespace graphopt::python
