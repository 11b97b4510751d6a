#pragma once

#include <cstdint>

namespace graphopt::runtime::cuda {

enum class Float : uint8_t { F16, BF16, F32, F64 };

}  // namespace graphopt::runtime::cuda
