#pragma once

#include <cstdint>

#include "support/format.h"
#include "support/size_arithmetic.h"

namespace graphopt {

// One operation of Checked, such as &Checked::add. An overflow throws an InputError.
template <auto kOperation>
int64_t checked(int64_t a, int64_t b) {
  Checked exact;
  const int64_t result = (exact.*kOperation)(a, b);
  if (exact.overflowed) fail("a size computation overflows 64 bits");
  return result;
}

}  // namespace graphopt
