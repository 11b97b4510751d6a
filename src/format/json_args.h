// Arguments and types as the graph format spells them.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "graphopt/arg.h"
#include "ir/expression_parser.h"

namespace graphopt {

// Keys stay in the order in which they were written. The library's map copies its values, deeply,
// whenever it grows, so this one starts with room for a node's keys.
template <class Key, class Mapped, class... Rest>
struct RoomyMap : nlohmann::ordered_map<Key, Mapped, Rest...> {
  using nlohmann::ordered_map<Key, Mapped, Rest...>::ordered_map;
  RoomyMap() { this->reserve(8); }
};
using Json = nlohmann::basic_json<RoomyMap>;

// A key's value. These throw an InputError if it is missing or of another kind.
const Json& member(const Json& object, const char* key);
const std::string& as_string(const Json& json, std::string_view what);
int64_t as_integer(const Json& json, std::string_view what);
const Json& as_array(const Json& json, std::string_view what);
// Null if the key is missing or null.
const Json* optional_member(const Json& object, const char* key);

Sym read_sym(const Json& json, const SymbolScope& scope);
TensorType read_type(const Json& json, const SymbolScope& scope);
Arg read_arg(const Json& json, const SymbolScope& scope,
             const std::function<Value*(const std::string&)>& lookup);

Json write_sym(const Sym& value);
Json write_type(const TensorType& type);
// `special` spells tensors, and may spell anything else; null leaves that to the format.
Json write_arg(const Arg& arg, const std::function<Json(const Arg&)>& special);

}  // namespace graphopt
