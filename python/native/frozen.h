#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "library.h"
#include "watch.h"

namespace graphopt::python {

// What a library has packed for all its entry points, which is dropped when a frozen input changes.
class PackedWeights {
 public:
  std::shared_ptr<graphopt_packs> current(const Library& library, const Tensors& inputs);

 private:
  // An entry that holds no watch is a weight that is read in the library.
  using Watches = std::map<std::pair<std::string_view, int>, std::optional<Watch>>;

  // Adds the entry point's frozen inputs that no call has had yet.
  [[nodiscard]] bool are_unchanged(const Library& library, const Tensors& inputs);

  std::mutex mutex_;
  Watches watches_;  // by name, and by how many earlier inputs have that name
  std::map<const graphopt_library*, std::vector<std::optional<Watch>*>> of_entry_;
  std::shared_ptr<graphopt_packs> packs_;
};

// For a library without packs, its frozen memory, which is filled again whenever the plan or a
// frozen input has changed.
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
