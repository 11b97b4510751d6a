// Chooses the temporaries that lie outside the arena; see runtime/holder.h.
#pragma once

#include "codegen/kernel.h"

namespace graphopt {

// By buffer. These are the results of libtorch's ops, and the operands that a custom op may keep.
std::vector<bool> find_held_buffers(const std::vector<Buffer>& buffers,
                                    const std::vector<Launch>& launches);

}  // namespace graphopt
