// The pieces of an exported program's JSON, and of its archive, that have no meaning of their own.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "frontend/torch/archive.h"
#include "frontend/torch/exported_sizes.h"

namespace graphopt::readers {

inline const std::string& text_in(const Json& object, const char* key) {
  return as_string(member(object, key), key);
}
inline const Json& list_in(const Json& object, const char* key) {
  return as_array(member(object, key), key);
}
inline const std::string& name_of(const Json& json) { return text_in(json, "name"); }
inline const Json& inner_graph(const Json& argument) {
  return member(member(argument, "as_graph"), "graph");
}

// Of an Argument's kind, such as "as_ints".
bool is_list_kind(const std::string& kind);
// An Argument that is a list as its elements, and any other as itself.
std::vector<Json> elements(const Json& argument);
// An Argument that is no list, tensor or symbolic number.
Arg plain_arg(const std::string& kind, const Json& value);

// The one program in an archive.
class ExportedFile {
 public:
  struct Payload {
    std::string record;
    const Json* meta = nullptr;
    bool is_constant = false;
  };

  explicit ExportedFile(const Archive& archive);

  [[nodiscard]] const Json& program() const { return program_; }
  [[nodiscard]] const Json& module() const { return member(program_, "graph_module"); }
  [[nodiscard]] const Json& graph() const { return member(module(), "graph"); }
  // "input_specs" or "output_specs"
  [[nodiscard]] const Json& specs(const char* key) const {
    return list_in(member(module(), "signature"), key);
  }
  [[nodiscard]] const Payload& payload(const std::string& label) const;
  // Null unless it is pickled, as a tensor subclass is.
  [[nodiscard]] const Payload* pickled(const std::string& label) const;
  // Those that are not pickled, by label.
  [[nodiscard]] const std::map<std::string, Payload>& payloads() const { return payloads_; }

  // The file does not say what torch.get_default_dtype() was, but its nodes' types show it.
  [[nodiscard]] DType default_dtype() const;

 private:
  Json program_;
  std::map<std::string, Json> configs_;
  std::map<std::string, Payload> payloads_;
  std::map<std::string, Payload> pickled_;
};

}  // namespace graphopt::readers
