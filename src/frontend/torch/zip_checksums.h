// libtorch's reader is built without its check of a zip file's checksums.
#pragma once

#include "frontend/torch/archive.h"

namespace graphopt::readers {

// Throws an InputError that names the first record whose bytes do not give their CRC-32.
void check_checksums(const Archive& archive);

}  // namespace graphopt::readers
