// The memory that a loop program works on.
#pragma once

#include <optional>
#include <string>

#include "graphopt/type.h"

namespace graphopt {

struct Buffer {
  enum class Kind : uint8_t { Temporary, Input, Output, Tangent, Gradient, Constant };

  Kind kind = Kind::Temporary;
  int index = 0;  // among the graph's inputs, outputs and so on
  DType dtype = DType::F32;
  Sym elements;
  std::string name;
  bool is_frozen = false;          // It holds the same values on every call; see freezing.h.
  Sym gaps;                        // how many of a temporary's elements its strides step over
  std::optional<TensorType> type;  // of the tensor that fills a temporary, if one does

  [[nodiscard]] Sym bytes() const { return elements * byte_size(dtype); }
};

// A tensor in a buffer. Its strides are the real ones, which may differ from the graph's.
struct Strided {
  int buffer = 0;
  TensorType type;
};

}  // namespace graphopt
