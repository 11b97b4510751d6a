// Names what a program's frozen tensors hold, so that other programs can find the same values.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/sizes.h"

namespace graphopt::runtime {

// The bytes that are hashed into a key.
class KeyText {
 public:
  template <class... Numbers>
  KeyText& add(Numbers... numbers) {
    (text_.append(reinterpret_cast<const char*>(&numbers), sizeof numbers), ...);
    return *this;
  }
  template <class T>
  KeyText& add_all(std::span<const T> values) {
    add(values.size());
    text_.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
    return *this;
  }
  [[nodiscard]] u64 key() const { return std::hash<std::string>()(text_); }

 private:
  std::string text_;
};

// An input goes by its name. A tensor that frozen steps compute goes by those steps and their
// operands, none of which depends on a size.
class FrozenKeys {
 public:
  FrozenKeys(const Program& program, const Sizes& sizes);

  // Of the whole storage that `tensor` lies in, once the frozen steps have run.
  [[nodiscard]] u64 of_storage(const TensorEntry& tensor) const;
  void describe(const TensorEntry& tensor, const Sizes& sizes, KeyText& text) const;

 private:
  const Program& program_;
  std::vector<u64> inputs_, allocations_;
};

}  // namespace graphopt::runtime
