// What libtorch can say about an op that graphopt has no definition of.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

// Whether PyTorch defines it only in terms of other ops.
bool is_composite(const Op& op);
// Runs that definition on tensors without data, and records the calls that it makes.
Results expand_composite(Recorder& recorder, const Op& op, const std::vector<Arg>& args);

// Whether the sizes of its results depend on its operands' values.
bool has_late_sizes(const Op& op);
// Runs the op on made-up data.
Types types_by_running(Recorder& recorder, const Call& call);

struct RealResult {
  std::optional<TensorType> type;
  bool views_first_operand = false;
};
// `args` have no symbols, and `layout_of` lays out their tensors. Nothing if the op fails.
std::vector<RealResult> run_on_made_up_data(
    Recorder& recorder, const Op& op, const std::vector<Arg>& args,
    const std::function<TensorType(const Value*)>& layout_of);

// Whether it changes a tensor's sizes, strides or storage in place.
bool changes_metadata(const Op& op);

// Sets libtorch's default dtype while it lives.
class DefaultDtype {
 public:
  explicit DefaultDtype(DType dtype);
  DefaultDtype(const DefaultDtype&) = delete;
  DefaultDtype& operator=(const DefaultDtype&) = delete;
  ~DefaultDtype();

 private:
  DType outer_;
};

// "aten.add.Tensor" for "aten.add.out", or "" if there is none.
std::string overload_without_out(const Op& op);

}  // namespace graphopt::readers
