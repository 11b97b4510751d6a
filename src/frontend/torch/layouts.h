// A graph's strides come from inference, from Meta kernels or from the file's record, and are not
// always eager's. That is harmless until the model observes them. Then libtorch's real kernels are
// asked, and the model is refused if they disagree.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "graphopt/graph.h"

namespace graphopt::readers {

class Recorder;

class Layouts {
 public:
  explicit Layouts(Recorder& recorder) : recorder_(recorder) {}

  // `type` is the layout that the tensor has in the model's file.
  void note_stored(const Value* value, const TensorType& type) { eager_[value] = type; }
  // A call that the model itself made. The values from `first_new` on came of it.
  void note_call(const Call& call, const std::vector<Arg>& results, size_t first_new);

  // `observer` names what looks at the layout.
  void require_strides(Value* value, std::string_view observer);
  void require_offset(Value* value, std::string_view observer);
  bool is_contiguous(Value* value, const DimOrder& order);
  // For as_strided and its like, which address an operand's storage.
  void check_call(const Call& call);
  // For reshape and its like, which give a view or a copy, if a write could tell which.
  void check_writes(const std::unordered_set<const Node*>& writers);

  // Whether a layout that the model observes may follow from an input's.
  [[nodiscard]] bool inputs_matter() const { return inputs_matter_; }
  void note_that_inputs_matter() { inputs_matter_ = true; }

 private:
  struct Step {
    const Op* op;
    std::vector<Arg> args;
    std::vector<Arg> results;
    std::string source;
    size_t nodes_before_next;
  };

  // At the example sizes. Nothing if libtorch cannot tell.
  const std::optional<TensorType>& in_eager(Value* value);
  void note_observed(Value* value);
  void find_results(const Step& step);
  void check_sharing(const Step& step);
  void exclude_ones(const TensorType& type,
                    const std::function<bool(const Sym::Substitution&)>& differs,
                    const std::string& reason);

  Recorder& recorder_;
  std::deque<Step> steps_;
  std::unordered_map<const Value*, const Step*> makers_;
  std::unordered_map<const Value*, std::optional<TensorType>> eager_;
  std::unordered_set<const Value*> observed_;  // with those that their layouts follow from
  bool inputs_matter_ = false;
};

}  // namespace graphopt::readers
