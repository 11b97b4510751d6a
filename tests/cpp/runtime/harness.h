// Tensors for testing routines, and a way to run a routine in every configuration.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/routine.h"

namespace graphopt::runtime::testing {

using Sizes = std::vector<int64_t>;

inline constexpr DLDataType f32{kDLFloat, 32, 1};
inline constexpr DLDataType f64{kDLFloat, 64, 1};
inline constexpr DLDataType f16{kDLFloat, 16, 1};
inline constexpr DLDataType bf16{kDLBfloat, 16, 1};

std::string name_of(DLDataType dtype);

// Strides that make `order`'s last dim innermost, with `gap` unused elements after each line.
Sizes strides_in_order(const Sizes& sizes, const std::vector<size_t>& order, int64_t gap = 0);
Sizes contiguous(const Sizes& sizes);

// Ends at an inaccessible page, so that an overrun crashes. Every type reads it as NaN at first.
std::shared_ptr<std::byte> guarded_memory(size_t bytes, size_t alignment);

class Tensor {
 public:
  Tensor() = default;  // an absent operand
  // Holds random values in [-1, 1]. Copies share them.
  Tensor(DLDataType dtype, const Sizes& sizes, const Sizes& strides);

  [[nodiscard]] const Operand& operand() const { return operand_; }
  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] size_t bytes() const { return bytes_; }

  // Elements are numbered in row-major order, whatever the strides.
  [[nodiscard]] std::vector<double> values() const;
  void assign(const std::vector<double>& values) const;
  void set(int64_t index, double value) const;

 private:
  [[nodiscard]] std::vector<int64_t> offsets() const;

  Operand operand_;
  size_t bytes_ = 0;
  std::shared_ptr<std::byte> memory_;
};

// The routines' descriptions, with tensors that have memory.
using Described = RoutineDescriptions<Tensor, int64_t, double>;
using Encoded = EncodedDescription<Tensor, int64_t, double>;

RoutineSpec spec_of(const Encoded& description, int threads);

struct Call {
  RoutinePointer (*make)(const RoutineSpec& spec);
  Encoded description;
  std::vector<std::vector<double>> expected;  // of the tensors that it writes
  int64_t terms = 1;                          // in each sum, which sets the tolerance
};

// Checks the results on each instruction set and several thread counts, and with fewer threads than
// the routine planned for. They must be repeatable, and the gaps in a result must stay untouched.
void check(const Call& call);

// Sets GRAPHOPT_MAX_ISA for as long as it lives.
class IsaLimit {
 public:
  explicit IsaLimit(const char* name);
  IsaLimit(const IsaLimit&) = delete;
  IsaLimit& operator=(const IsaLimit&) = delete;
  ~IsaLimit();
};

}  // namespace graphopt::runtime::testing
