// The tensors in a model's file, as values of its graph. Whatever the model writes to is state,
// which lasts between calls, and tensors that overlap there see each other's writes.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "frontend/torch/recorder.h"

namespace graphopt::readers {

struct StoredTensor {
  // Both formats save weights and constants apart, and forget any storage that the two shared.
  enum class Section : uint8_t { Weights, Constants };

  std::string label;  // empty for a constant without a name
  Input::Role role = Input::Role::Buffer;
  TensorType type;      // with the strides and the offset that it has in its storage
  std::string storage;  // a key
  std::function<std::string_view()> bytes;  // of the whole storage; valid until the next such call
  Section section = Section::Weights;
  bool may_be_a_buffer = false;  // one that the model reached by another route than its name
  bool requires_grad = false;
};

class StoredTensors {
 public:
  // For each storage, the tensors in it that the model uses.
  using ByStorage = std::map<std::string, std::vector<StoredTensor>>;

  StoredTensors(Recorder& recorder, const ByStorage& state) : recorder_(recorder), state_(state) {}

  Value* value_of(const StoredTensor& tensor);
  // Whether an earlier recording has shown that the model writes to it.
  [[nodiscard]] bool is_state(const std::string& storage) const { return state_.contains(storage); }
  // Whether the value is one of several that view a single input.
  [[nodiscard]] bool is_shared(Value* value) const;

  // Adds the storages that were recorded wrongly, since it was not known that they are written to.
  // Returns whether there are any.
  bool find_more_state(ByStorage& state) const;
  void refuse_forgotten_sharing() const;

 private:
  struct Used {
    StoredTensor tensor;
    Value* value = nullptr;
  };
  struct Storage {
    std::vector<Used> used;
    size_t bytes = 0;
    bool overlaps = false;   // It is state, and its tensors share elements.
    Value* whole = nullptr;  // the input that they then view
    int64_t start = 0;       // of that input
  };

  Value* add_apart(const StoredTensor& tensor, Storage& storage);
  Value* add_view(const StoredTensor& tensor, Storage& storage);
  [[nodiscard]] bool is_written(const Storage& storage) const;

  Recorder& recorder_;
  const ByStorage& state_;
  std::map<std::string, Storage> storages_;
};

// Which storages are state is known only at the end, so `record` may be called again.
std::unique_ptr<Graph> record_model(const std::shared_ptr<OpTable>& ops,
                                    const std::vector<std::string>& keep,
                                    const std::function<void(Recorder&, StoredTensors&)>& record);

}  // namespace graphopt::readers
