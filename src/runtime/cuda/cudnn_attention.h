#pragma once

#include "runtime/routine.h"

namespace graphopt::runtime::cuda {

// Null if cuDNN's fused attention does not take it. The answer is the same for an attention and
// its gradient, which must agree on the logsumexp and on what dropout drops.
RoutinePointer make_cudnn_attention(const RoutineSpec& spec, bool is_gradient);

}  // namespace graphopt::runtime::cuda
