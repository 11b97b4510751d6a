#pragma once

#include <string_view>

#include "import/json_args.h"

namespace graphopt {

// Also reads the bare NaN and Infinity that Python writes. Throws an InputError.
Json parse_document(std::string_view text);

}  // namespace graphopt
