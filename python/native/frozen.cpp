#include "frozen.h"

#include "pool.h"

namespace graphopt::python {
namespace {

int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace

c10::Storage FrozenWeights::current(const Library& library, const Plan& plan,
                                    const std::vector<at::Tensor>& inputs, graphopt_call call) {
  const Ports ports = library.inputs();

  const std::scoped_lock lock(mutex_);
  bool is_current = plan.get() == plan_.get();
  for (size_t i = 0, next = 0; is_current && i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_FROZEN)) continue;
    const Stamp& stamp = stamps_[next++];
    is_current = stamp.storage._unsafe_get_target() == inputs[i].storage().unsafeGetStorageImpl() &&
                 stamp.data == inputs[i].const_data_ptr() && stamp.version == version_of(inputs[i]);
  }
  if (is_current) return memory_;

  plan_.reset();
  stamps_.clear();
  memory_ = {};  // so that the pool can hand it out again
  memory_ = c10::Storage({}, static_cast<int64_t>(plan->frozen_bytes), &pooled_allocator());
  call.frozen = memory_.mutable_data();
  library.freeze(plan, call);
  for (size_t i = 0; i < ports.size(); ++i) {
    if (!(ports[i].flags & GRAPHOPT_FROZEN)) continue;
    stamps_.push_back({inputs[i].storage().getWeakStorageImpl(), inputs[i].const_data_ptr(),
                       version_of(inputs[i])});
  }
  plan_ = library.prepare(call.inputs);  // held, so that no later plan has its address
  return memory_;
}

}  // namespace graphopt::python
