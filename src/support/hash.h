#pragma once

#include <cstddef>

namespace graphopt {

inline size_t hash_combine(size_t seed, size_t value) {
  const size_t mixed = (seed ^ value) * 0x9e3779b97f4a7c15ULL;
  return mixed ^ (mixed >> 29) ^ (seed << 7);
}

}  // namespace graphopt
