// Interval arithmetic that saturates: a bound that leaves int64_t becomes no bound.
#pragma once

#include <algorithm>

#include "graphopt/sym.h"

namespace graphopt {

inline constexpr Interval kUnbounded;

inline int64_t saturate(__int128 value) {
  return static_cast<int64_t>(std::clamp<__int128>(value, kUnbounded.min, kUnbounded.max));
}

inline bool is_infinite(int64_t bound) {
  return bound == kUnbounded.min || bound == kUnbounded.max;
}

inline Interval operator+(Interval a, Interval b) {
  const auto sum = [](int64_t x, int64_t y, int64_t none) {
    return x == none || y == none ? none : saturate(static_cast<__int128>(x) + y);
  };
  return {sum(a.min, b.min, kUnbounded.min), sum(a.max, b.max, kUnbounded.max)};
}

inline Interval operator*(Interval a, Interval b) {
  const auto times = [](int64_t x, int64_t y) {
    if (x == 0 || y == 0 || (!is_infinite(x) && !is_infinite(y))) {
      return saturate(static_cast<__int128>(x) * y);
    }
    return (x < 0) == (y < 0) ? kUnbounded.max : kUnbounded.min;
  };
  const auto corners = {times(a.min, b.min), times(a.min, b.max), times(a.max, b.min),
                        times(a.max, b.max)};
  return {std::min(corners), std::max(corners)};
}

}  // namespace graphopt
