// The targets behind --opset, for graphs that go to another compiler.
#pragma once

#include "graphopt/target.h"

namespace graphopt::targets {

// These two change only what the target leaves to the CPU.
// Stops decomposing at the ATen ops for which the CPU has routines.
std::shared_ptr<const Target> over_aten(const Target& target);
// Spells as ATen ops the internal ones that decomposing and partitioning leave behind.
std::shared_ptr<const Target> without_internal_ops(const Target& target);

std::shared_ptr<const Target> core_aten();

}  // namespace graphopt::targets
