#pragma once

#include <span>
#include <vector>

#include "graphopt/abi.h"
#include "runtime/arena.h"
#include "runtime/sizes.h"
#include "runtime/strided.h"

namespace graphopt::runtime {

// While it lasts, `call` has copies in the plan's layout in the place of the inputs `others`.
// Those whose ports have the flag `written` are then copied back, also after a failure.
class StagedInputs {
 public:
  StagedInputs(const Program& program, const Sizes& sizes, std::span<const int> others,
               unsigned written, graphopt_call& call)
      : originals_(call.inputs) {
    if (others.empty()) return;
    inputs_.assign(call.inputs, call.inputs + program.inputs.count);
    for (const int input : others) {
      DLTensor& copy = inputs_[input];
      copy.strides = const_cast<int64_t*>(sizes.of(program.inputs[input].tensor).strides.data());
      copy.byte_offset = 0;
      copy.data = memory_.emplace_back(allocate_aligned(static_cast<i64>(span_bytes(copy)))).get();
      copy_elements(originals_[input], copy);
      if ((program.inputs[input].flags & written) != 0) written_.push_back(input);
    }
    call.inputs = inputs_.data();
  }
  StagedInputs(const StagedInputs&) = delete;
  StagedInputs& operator=(const StagedInputs&) = delete;

  ~StagedInputs() {
    for (const int input : written_) copy_elements(inputs_[input], originals_[input]);
  }

 private:
  const DLTensor* originals_;
  std::vector<DLTensor> inputs_;
  std::vector<AlignedBytes> memory_;
  std::vector<int> written_;
};

}  // namespace graphopt::runtime
