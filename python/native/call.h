// Runs a compiled library on PyTorch tensors. Nothing here needs the GIL.
#pragma once

#include <memory>

#include "library.h"
#include "saved.h"
#include "tensors.h"

namespace graphopt::python {

struct ForwardResult {
  Tensors outputs;
  Arena arena;
  Plan plan;                       // with the sizes that forward ended with
  std::vector<c10::Storage> held;  // of Library::held_values, in their order
};

// Leaves history, and the version counters of the inputs, to the caller.
ForwardResult run_forward(const Library& library, const Tensors& inputs);

// What the caller keeps for backward: the SAVED inputs, the storage of each SAVED output, and the
// values that are held outside the arena.
Tensors saved_ports(const Library& library, const Tensors& inputs, const ForwardResult& result);

// `ports` are those of saved_ports, as autograd gave them back. An undefined tangent is zero. With
// `consumes_ports`, a gradient may overwrite an input that only `ports` refers to.
Tensors run_backward(const Library& library, SavedValues& saved, Tensors ports,
                     const Tensors& tangents, bool consumes_ports = false);

// Runs forward as an op that autograd knows.
Tensors call(const std::shared_ptr<const Library>& library, const Tensors& inputs);

}  // namespace graphopt::python
