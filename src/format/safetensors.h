// The safetensors format: a header's length, the header as JSON, and the tensors' bytes.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "format/json_text.h"
#include "graphopt/type.h"

namespace graphopt {

struct StoredTensor {
  std::string dtype;  // such as "F32"
  Json shape;
  std::string_view bytes;
};

struct Safetensors {
  std::map<std::string, std::string> metadata;
  std::map<std::string, StoredTensor> tensors;
};

// Empty for a dtype that the format lacks.
const char* safetensors_name(DType dtype);

// Throws an InputError unless each byte after the header belongs to exactly one tensor.
Safetensors parse_safetensors(std::string_view file);
std::string to_bytes(const Safetensors& file);

}  // namespace graphopt
