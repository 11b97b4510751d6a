// The plain tensors inside a tensor subclass, such as a quantized weight, that torch.save wrote.
// The pickle is read as data: nothing that it names is imported or called.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "frontend/torch/archive.h"

namespace graphopt::readers {

class PickledTensors {
 public:
  struct Part {
    TensorType type;
    std::string record;  // of its storage, in archive()
  };

  explicit PickledTensors(std::string bytes);

  [[nodiscard]] const Archive& archive() const { return archive_; }
  // `path` is an attribute of the subclass, or several with dots between them.
  [[nodiscard]] Part part(std::string_view path) const;

 private:
  class Parser;

  // A number, a text, a global's name, or else what holds others: a tuple, a list, a dict's keys
  // and values in turn, or a call's function and arguments.
  struct Object {
    int64_t number = 0;
    std::string text;
    std::vector<size_t> items;  // as places in `objects_`
  };

  [[nodiscard]] const Object& item(const Object& holder, size_t index) const;
  // Null unless the object is a call of that function.
  [[nodiscard]] const Object* arguments_of(const Object& object, std::string_view function) const;
  [[nodiscard]] const Object& attribute(const Object& wrapper, std::string_view name) const;
  [[nodiscard]] Part as_part(const Object& tensor) const;

  Archive archive_;
  std::vector<Object> objects_;
  size_t root_ = 0;
};

}  // namespace graphopt::readers
