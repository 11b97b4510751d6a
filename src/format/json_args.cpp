#include "format/json_args.h"

#include <cmath>

#include "support/format.h"

namespace graphopt {
namespace {

constexpr int kDeepestList = 8;

[[noreturn]] void fail_as_not(const Json& json, std::string_view what, std::string_view kind) {
  constexpr size_t kLongestQuote = 80;
  fail("{} must be {}, but is {}", what, kind,
       json.is_structured() ? fmt::format("an {}", json.type_name())
                            : json.dump(-1, ' ', true).substr(0, kLongestQuote));
}

DType read_dtype(const Json& json) {
  const std::string& name = as_string(json, "a dtype");
  const auto dtype = parse_dtype(name);
  if (!dtype) fail("'{}' is not a dtype that graphopt knows", name);
  return *dtype;
}

Real read_real(const Json& json, const SymbolScope& scope) {
  if (json.is_number()) return json.get<double>();
  if (json.is_object()) return read_real(member(json, "float"), scope);
  return parse_whole(parse_real, as_string(json, "a real that is no number"), scope);
}

Json write_real(const Real& value) {
  // JSON has no infinity, and tools that rewrite it lose the sign of zero.
  const double number = value.example();
  const bool is_plain =
      value.is_constant() && std::isfinite(number) && (number != 0 || !std::signbit(number));
  return is_plain ? Json(number) : Json(to_string(value));
}

Arg read_tagged(const Json& json, const SymbolScope& scope) {
  for (const auto& [key, value] : json.items()) {
    if (key == "int") return read_sym(value, scope);
    if (key == "float") return read_real(value, scope);
    if (key == "string") return as_string(value, "a string");
    if (key == "dtype") return read_dtype(value);
    if (const auto kind = parse_tag_kind(key)) return Tag{*kind, as_string(value, key)};
    if (key == "complex" && as_array(value, "a complex number").size() == 2) {
      return std::complex(read_real(value[0], {}).example(), read_real(value[1], {}).example());
    }
  }
  fail("an argument that is an object needs a key such as \"int\", \"float\" or \"dtype\"");
}

Arg read_nested(const Json& json, const SymbolScope& scope,
                const std::function<Value*(const std::string&)>& lookup, int depth) {
  if (json.is_null()) return {};
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_number_float()) return json.get<double>();
  if (json.is_number()) return as_integer(json, "an argument");
  if (json.is_object()) return read_tagged(json, scope);
  if (json.is_string()) {
    const auto& text = json.get_ref<const std::string&>();
    if (!text.starts_with('%'))
      fail_as_not(json, "a string argument", "\"%name\" or {\"string\": ...}");
    return lookup(text.substr(1));
  }
  if (depth >= kDeepestList) fail("lists are nested more than {} deep", kDeepestList);
  Arg::List elements;
  for (const Json& element : json)
    elements.push_back(read_nested(element, scope, lookup, depth + 1));
  return elements;
}

}  // namespace

const Json* optional_member(const Json& object, const char* key) {
  if (!object.is_object()) fail_as_not(object, fmt::format("what holds \"{}\"", key), "an object");
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json& member(const Json& object, const char* key) {
  const Json* value = optional_member(object, key);
  if (value == nullptr) fail("\"{}\" is missing", key);
  return *value;
}

const std::string& as_string(const Json& json, std::string_view what) {
  if (!json.is_string()) fail_as_not(json, what, "a string");
  return json.get_ref<const std::string&>();
}

int64_t as_integer(const Json& json, std::string_view what) {
  const bool is_whole = json.is_number_float() && std::abs(json.get<double>()) < 0x1p53 &&
                        json.get<double>() == std::trunc(json.get<double>());
  const bool overflows = json.is_number_unsigned() && json.get<int64_t>() < 0;
  if ((!json.is_number_integer() && !is_whole) || overflows)
    fail_as_not(json, what, "a 64-bit integer");
  return json.get<int64_t>();
}

const Json& as_array(const Json& json, std::string_view what) {
  if (!json.is_array()) fail_as_not(json, what, "an array");
  return json;  // NOLINT(bugprone-return-const-ref-from-parameter): it is part of a document.
}

Sym read_sym(const Json& json, const SymbolScope& scope) {
  if (!json.is_string()) return as_integer(json, "a size that is no expression");
  const auto& text = json.get_ref<const std::string&>();
  const auto symbol = scope.find(text);
  return symbol != scope.end() ? symbol->second : parse_whole(parse_sym, text, scope);
}

TensorType read_type(const Json& json, const SymbolScope& scope) {
  TensorType type{.dtype = read_dtype(member(json, "dtype"))};
  for (const Json& size : as_array(member(json, "sizes"), "\"sizes\""))
    type.sizes.push_back(read_sym(size, scope));
  for (const Json& stride : as_array(member(json, "strides"), "\"strides\""))
    type.strides.push_back(read_sym(stride, scope));
  if (const Json* offset = optional_member(json, "offset")) type.offset = read_sym(*offset, scope);
  if (const Json* device = optional_member(json, "device"))
    type.device = as_string(*device, "\"device\"");
  check_type(type);
  return type;
}

Arg read_arg(const Json& json, const SymbolScope& scope,
             const std::function<Value*(const std::string&)>& lookup) {
  return read_nested(json, scope, lookup, 0);
}

Json write_sym(const Sym& value) {
  return value.is_constant() ? Json(value.constant_term()) : Json(to_string(value));
}

Json write_type(const TensorType& type) {
  Json json = {
      {"dtype", torch_name(type.dtype)}, {"sizes", Json::array()}, {"strides", Json::array()}};
  for (const Sym& size : type.sizes) json["sizes"].push_back(write_sym(size));
  for (const Sym& stride : type.strides) json["strides"].push_back(write_sym(stride));
  if (type.offset != 0) json["offset"] = write_sym(type.offset);
  if (type.device != "cpu") json["device"] = type.device;
  return json;
}

Json write_arg(const Arg& arg, const std::function<Json(const Arg&)>& special) {
  if (Json json = special(arg); !json.is_null() || arg.is_none()) return json;
  if (arg.is<bool>()) return arg.as<bool>();
  if (arg.is<Sym>()) {
    return arg.as<Sym>().is_constant() ? write_sym(arg.as<Sym>())
                                       : Json{{"int", write_sym(arg.as<Sym>())}};
  }
  if (arg.is<Real>()) return {{"float", write_real(arg.as<Real>())}};
  if (arg.is<std::string>()) return {{"string", arg.as<std::string>()}};
  if (arg.is<DType>()) return {{"dtype", torch_name(arg.as<DType>())}};
  if (arg.is<Tag>()) return {{to_string(arg.as<Tag>().kind), arg.as<Tag>().name}};
  if (arg.is<std::complex<double>>()) {
    const auto number = arg.as<std::complex<double>>();
    return {{"complex", Json::array({write_real(number.real()), write_real(number.imag())})}};
  }
  Json elements = Json::array();
  for (const Arg& element : arg.as<Arg::List>()) elements.push_back(write_arg(element, special));
  return elements;
}

}  // namespace graphopt
