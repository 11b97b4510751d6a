#pragma once

#include <memory>

#include "codegen/backend.h"

namespace graphopt::cpu {

// `arch` is as g++'s -march, or "portable".
std::unique_ptr<Backend> make_backend(std::string arch);

}  // namespace graphopt::cpu
