#include "frontend/torch/exported_sizes.h"

#include <algorithm>
#include <regex>
#include <set>

#include "frontend/torch/sympy.h"
#include "support/format.h"

namespace graphopt::readers {
namespace {

const Json& only_value(const Json& json) {
  if (!json.is_object() || json.size() != 1) fail("a union must be an object with one key");
  return json.front();
}

const std::string* expression_of(const Json& size) {
  const Json* symbolic = optional_member(size, "as_expr");
  return symbolic != nullptr ? &as_string(member(*symbolic, "expr_str"), "an expression") : nullptr;
}

Sym as_size(const Number& number) {
  const auto* size = std::get_if<Sym>(&number);
  if (size == nullptr) fail<UnsupportedError>("a size is not an integer expression");
  return *size;
}

// "L['d']['p']" and "d.p" are both "d_p".
std::string plain_path(const std::string& path) {
  static const std::regex separators("[^A-Za-z0-9]+");
  const std::string joined = std::regex_replace("." + path + ".", separators, "_");
  return joined.starts_with("_L_") && path.starts_with("L[") ? joined.substr(2) : joined;
}

const Input& input_at(const Graph& graph, const std::string& path) {
  for (const std::string& wanted :
       {plain_path(path), plain_path(path.substr(path.find(']') + 1))}) {
    for (const Input& input : graph.inputs()) {
      if (input.role == Input::Role::Argument && plain_path(input.label) == wanted) return input;
    }
  }
  fail("{} is not an input", path);
}

Sym observed(const Input& input, const std::string& property, const std::string& index) {
  const TensorType& type = input.value->type();
  if (property == "storage_offset") return type.offset;
  const Shape& values = property == "size" ? type.sizes : type.strides;
  if (property.empty() ? !input.integer : index.empty() || std::stoul(index) >= values.size())
    fail("'{}' has no such size", input.label);
  return property.empty() ? *input.integer : values[std::stoul(index)];
}

std::string over_symbols(const Graph& graph, std::string code) {
  constexpr size_t kLongestGuard = 4096;  // std::regex recurses on each letter
  static const std::regex reference(
      R"((L(?:\[[^\]]*\]|\.(?!size\(|stride\(|storage_offset\()\w+)+))"
      R"((?:\.(size|stride|storage_offset)\(\)(?:\[(\d{1,2})\])?)?)");
  static const std::regex prefixes(R"(math\.|torch\._?sym_)");
  if (code.size() > kLongestGuard) fail("it is too long");
  for (std::smatch match; std::regex_search(code, match, reference);) {
    code =
        fmt::format("{}({}){}", match.prefix().str(),
                    observed(input_at(graph, match[1]), match[2], match[3]), match.suffix().str());
  }
  return std::regex_replace(code, prefixes, "");
}

}  // namespace

Variant::Variant(const Json& json) : value(only_value(json)) { kind = json.begin().key(); }

DType exported_dtype(const Json& number) {
  using enum DType;
  static const std::map<int64_t, DType> dtypes = {
      {1, U8},    {2, I8},   {3, I16},     {4, I32},     {5, I64},   {6, F16},
      {7, F32},   {8, F64},  {9, C32},     {10, C64},    {11, C128}, {12, Bool},
      {13, BF16}, {28, U16}, {29, F8E4M3}, {30, F8E5M2}, {34, U32},  {35, U64}};
  const auto found = dtypes.find(as_integer(number, "a dtype"));
  if (found == dtypes.end())
    fail<UnsupportedError>("dtype number {} is not supported", number.dump());
  return found->second;
}

std::string exported_device(const Json& device) {
  const std::string& type = as_string(member(device, "type"), "a device");
  const Json* index = optional_member(device, "index");
  return index == nullptr || type == "cpu"
             ? type
             : fmt::format("{}:{}", type, as_integer(*index, "an index"));
}

ExportedSizes::ExportedSizes(const Json& program, Graph& graph)
    : ranges_(member(program, "range_constraints")) {
  const Json& body = member(member(program, "graph_module"), "graph");
  std::vector<const Json*> sizes;
  for (const char* list : {"sizes", "strides"}) {
    for (const Json& input : as_array(member(body, "inputs"), "\"inputs\"")) {
      const auto [kind, value] = Variant(input);
      if (kind == "as_sym_int" && value.contains("as_name")) {
        sizes.push_back(
            &member(member(body, "sym_int_values"), as_string(value["as_name"], "a name").c_str()));
      }
      if (kind != "as_tensor") continue;
      const Json& meta =
          member(member(body, "tensor_values"), as_string(member(value, "name"), "a name").c_str());
      for (const Json& size : as_array(member(meta, list), list)) sizes.push_back(&size);
      sizes.push_back(&member(meta, "storage_offset"));
    }
  }
  for (size_t known = SIZE_MAX; std::exchange(known, symbols_.size()) != symbols_.size();) {
    for (const Json* size : sizes) learn_example(*size, graph);
  }
}

// A size that is a*s + b with one unknown s gives that its example.
void ExportedSizes::learn_example(const Json& size, Graph& graph) {
  const std::string* text = expression_of(size);
  const Json* hint = text != nullptr ? optional_member(size["as_expr"], "hint") : nullptr;
  if (hint == nullptr) return;
  std::set<std::string> unknown;
  const auto value_at = [&](int64_t trial) {
    const auto symbol = [&](const std::string& name) {
      if (symbols_.contains(name)) return Sym(symbols_.at(name).example());
      unknown.insert(name);
      return Sym(trial);
    };
    return as_size(parse_sympy(*text, symbol));
  };
  const Sym at_one = value_at(1);
  if (unknown.size() != 1) return;
  const Sym slope = value_at(2) - at_one;
  const Sym wanted = as_integer(member(*hint, "as_int"), "an example size");
  if (slope == 0) return;
  const int64_t example = (floordiv(wanted - at_one, slope) + 1).example();
  if (value_at(example) != wanted) return;
  Interval range = bounds(*unknown.begin());
  // Export gives every dynamic size a lower bound of 2, which its loaded module does not check.
  if ((range.min == 0 || range.min == 2) && example > 0) range.min = 1;
  SymbolScope scope;
  graph.symbols.push_back(declare_symbol(scope, *unknown.begin(), range, example));
  bind(*unknown.begin(), graph.symbols.back());
}

Interval ExportedSizes::bounds(const std::string& symbol) const {
  Interval range;
  if (const Json* given = optional_member(ranges_, symbol.c_str())) {
    if (const Json* low = optional_member(*given, "min_val"))
      range.min = as_integer(*low, "a bound");
    if (const Json* high = optional_member(*given, "max_val"))
      range.max = as_integer(*high, "a bound");
  }
  if (range.max >= INT64_MAX - 1) range.max = Interval().max;
  if (range.min <= INT64_MIN + 1) range.min = Interval().min;
  if (range.min > range.max) fail("the range of {} is empty", symbol);
  return range;
}

Number ExportedSizes::number(const Json& json) const {
  const std::string* text = expression_of(json);
  if (text == nullptr) {
    const auto plain =
        to_number(read_arg(only_value(json), {}, [](const std::string&) { return nullptr; }));
    if (!plain) fail("{} is not a number", json.dump());
    return *plain;
  }
  return parse_sympy(*text, [&](const std::string& name) {
    if (!symbols_.contains(name))
      fail<UnsupportedError>("the size {} comes from the data in a way that is not supported",
                             name);
    return symbols_.at(name);
  });
}

TensorType ExportedSizes::type(const Json& meta) const {
  constexpr int64_t kStrided = 7;
  if (member(meta, "layout") != kStrided)
    fail<UnsupportedError>("sparse tensors are not supported");
  TensorType type{.dtype = exported_dtype(member(meta, "dtype")),
                  .offset = as_size(number(member(meta, "storage_offset"))),
                  .device = exported_device(member(meta, "device"))};
  for (const Json& size : as_array(member(meta, "sizes"), "\"sizes\""))
    type.sizes.push_back(as_size(number(size)));
  for (const Json& stride : as_array(member(meta, "strides"), "\"strides\""))
    type.strides.push_back(as_size(number(stride)));
  check_type(type);
  return type;
}

std::optional<std::string> ExportedSizes::unbound_symbol(const Json& json) const {
  const std::string* text = expression_of(json);
  if (text == nullptr || !text->starts_with("Symbol(")) return std::nullopt;
  std::optional<std::string> found;
  parse_sympy(*text, [&](const std::string& name) {
    if (!symbols_.contains(name)) found = name;
    return Sym();
  });
  return found;
}

void add_exported_guard(Graph& graph, const std::string& code) {
  SymbolScope scope;
  for (const Sym& symbol : graph.symbols) scope.emplace(symbol.atom()->name, symbol);
  Condition condition;
  try {
    condition = parse_whole(parse_condition, over_symbols(graph, code), scope);
  } catch (const InputError& error) {
    fail<UnsupportedError>("the guard {} cannot be expressed: {}", code, error.what());
  }
  graph.require(condition, "the model was exported for certain sizes");
}

}  // namespace graphopt::readers
