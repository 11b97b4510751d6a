#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "library.h"
#include "watch.h"

namespace graphopt::python {

// A library's frozen memory, which is filled again whenever the plan or a frozen input has changed.
class FrozenWeights {
 public:
  // `call` has the inputs and an arena. The storage stays valid for as long as it is held.
  c10::Storage current(const Library& library, const Plan& plan,
                       const std::vector<at::Tensor>& inputs, graphopt_call call,
                       c10::Device device);

 private:
  std::mutex mutex_;
  std::shared_ptr<const graphopt_plan> plan_;
  std::vector<std::optional<Watch>> watches_;  // none for a weight that is read in the library
  c10::Storage memory_;
};

}  // namespace graphopt::python
