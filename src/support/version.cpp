#include "graphopt/version.h"

namespace graphopt {

const char* version() { return GRAPHOPT_VERSION; }
const char* torch_version() { return GRAPHOPT_TORCH_VERSION; }

}  // namespace graphopt
