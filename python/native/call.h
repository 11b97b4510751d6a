// Runs a compiled library on PyTorch tensors. Nothing here needs the GIL.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "library.h"

namespace graphopt::python {

using Tensors = std::vector<at::Tensor>;

struct ForwardResult {
  Tensors outputs;
  at::Tensor arena;
};

// These two leave history, and the version counters of the inputs, to the caller.
ForwardResult run_forward(const Library& library, const Tensors& inputs);
// `saved` is the arena, then the SAVED inputs, then the SAVED outputs. An undefined tangent is
// zero. With `consumes_saved`, a gradient may overwrite an input that only `saved` refers to.
Tensors run_backward(const Library& library, const Tensors& saved, const Tensors& tangents,
                     bool consumes_saved = false);

// Runs forward as an op that autograd knows.
Tensors call(const std::shared_ptr<const Library>& library, const Tensors& inputs);

}  // namespace graphopt::python
