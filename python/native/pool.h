// Memory for arenas, outputs and gradients that is reused from step to step.
#pragma once

#include <c10/core/Storage.h>

namespace graphopt::python {

// malloc hands large blocks back to the kernel, so that every step would fault them in again. This
// allocator keeps them, up to twice the most that was ever in use at once.
c10::Allocator& pooled_allocator();
// Whether it is one of the pool's own blocks, which start on a page.
bool is_pooled(const c10::Storage& storage);

// Unmaps the blocks that are not in use, and starts the bound afresh.
void trim_pool();

}  // namespace graphopt::python
