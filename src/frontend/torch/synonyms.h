// The ops that become others without libtorch's help: because it has no formula for them, or one
// that needs fixed sizes, or one that gives a graph unlike AOTAutograd's.
#pragma once

#include <optional>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// Nothing if the call is none of those. `is_kept` leaves it whole if it can be.
std::optional<Results> respell(Recorder& recorder, const Call& call, bool is_kept);

}  // namespace graphopt::readers
