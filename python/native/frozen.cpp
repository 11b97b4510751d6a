#include "frozen.h"

namespace graphopt::python {
namespace {

bool still_holds(std::optional<Watch>& watch, const at::Tensor& input) {
  return input.defined() ? watch && watch->is_unchanged(input) : !watch;
}

}  // namespace

bool PackedWeights::are_unchanged(const Library& library, const Tensors& inputs) {
  const auto [known, is_first_call] = of_entry_.try_emplace(&library.abi());
  std::vector<std::optional<Watch>*>& own = known->second;
  std::map<std::string_view, int> namesakes;
  for (size_t i = 0, next = 0; i < inputs.size(); ++i) {
    const graphopt_port& port = library.inputs()[i];
    if (!(port.flags & GRAPHOPT_FROZEN)) continue;
    bool is_new = false;
    if (is_first_call) {
      const auto entry = watches_.try_emplace({port.name, namesakes[port.name]++});
      own.push_back(&entry.first->second);
      is_new = entry.second;
    }
    std::optional<Watch>& watch = *own[next++];
    if (is_new && inputs[i].defined()) watch.emplace(inputs[i]);
    if (!is_new && !still_holds(watch, inputs[i])) return false;
  }
  return true;
}

std::shared_ptr<graphopt_packs> PackedWeights::current(const Library& library,
                                                       const Tensors& inputs) {
  const std::scoped_lock lock(mutex_);
  // If watching throws, the next call finds no packs, and starts again.
  std::shared_ptr<graphopt_packs> packs = std::move(packs_);
  if (packs && are_unchanged(library, inputs)) return packs_ = packs;
  of_entry_.clear();
  watches_.clear();
  static_cast<void>(are_unchanged(library, inputs));
  packs.reset(library.abi().open_packs(), library.abi().close_packs);
  if (!packs) throw std::bad_alloc();
  return packs_ = packs;
}

c10::Storage FrozenWeights::current(const Library& library, const Plan& plan,
                                    const std::vector<at::Tensor>& inputs, graphopt_call call,
                                    c10::Device device) {
  const Ports ports = library.inputs();

  const std::scoped_lock lock(mutex_);
  bool is_current = plan.get() == plan_.get();
  for (size_t i = 0, next = 0; is_current && i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_FROZEN)) continue;
    is_current = still_holds(watches_[next++], inputs[i]);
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
