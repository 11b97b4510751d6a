#include "graphopt/version.h"

namespace graphopt {

const char* version() { return GRAPHOPT_VERSION; }

}  // namespace graphopt
