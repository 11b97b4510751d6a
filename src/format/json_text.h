#pragma once

#include <string_view>

#include "format/json_args.h"

namespace graphopt {

// Also reads the bare NaN and Infinity that Python writes. Throws an InputError.
Json parse_document(std::string_view text);

// The line on which the element at `path` starts, such as {"forward", "nodes", "3"}; or as much of
// the path as there is.
int line_of(std::string_view text, const std::vector<std::string>& path);

}  // namespace graphopt
