#pragma once

#include <cstdint>
#include <string_view>

namespace graphopt {

// XXH3 with 64 bits. Unlike std::hash, it is the same with every compiler and standard library, so
// it may be written to a file.
uint64_t stable_hash(std::string_view bytes);

}  // namespace graphopt
