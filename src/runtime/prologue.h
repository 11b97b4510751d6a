#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "runtime/epilogue.h"

namespace graphopt::runtime {

// A product, with its epilogue, whose rows the next routine asks for as it needs them. They go to
// that routine's scratch memory, so the tensor between the two never leaves the cache.
class Prologue {
 public:
  static constexpr size_t kMostTensors = 32;

  struct Step {
    const Routine* routine = nullptr;  // null for a missing epilogue
    std::array<void*, kMostTensors> data{};
    uint32_t result_slots = 0;  // a bit for each that is the tensor between the two

    [[nodiscard]] Step writing_to(void* origin) const {
      Step moved = *this;
      for (size_t slot = 0; slot < kMostTensors; ++slot) {
        if (((result_slots >> slot) & 1U) != 0) moved.data[slot] = origin;
      }
      return moved;
    }
  };

  Step product, epilogue;
  const std::byte* packed = nullptr;

  void operator()(Interval rows, float* destination) const {
    float* const origin =
        destination - (rows.begin * product.routine->rows_on_request().end_column);
    const Step kernel = epilogue.writing_to(origin);
    const std::array data = product.writing_to(origin).data;
    if (kernel.routine == nullptr)
      return product.routine->run_rows(data.data(), rows.begin, rows.end, {packed});
    const Epilogue finish(*kernel.routine, kernel.data.data());
    product.routine->run_rows(data.data(), rows.begin, rows.end, {packed, &finish});
  }
};

}  // namespace graphopt::runtime
