#include "bridge/arguments.h"

#include <ATen/ScalarOps.h>

#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bridge/dtypes.h"

namespace graphopt::bridge {
namespace {

using c10::IValue;
using c10::TypeKind;
using nlohmann::json;

Argument constant(IValue value) {
  return [value = std::move(value)](const Slots&) { return value; };
}

template <class Function>
Argument converted(Argument argument, Function convert) {
  return [argument = std::move(argument), convert](const Slots& slots) -> IValue {
    return convert(argument(slots).toScalar());
  };
}

template <class T>
T named(const json& name, const std::map<std::string, T>& choices) {
  const auto found = choices.find(name.get<std::string>());
  TORCH_CHECK(found != choices.end(), "unknown name ", name.dump());
  return found->second;
}

double real(const json& value) {
  using Limits = std::numeric_limits<double>;
  if (value.is_number()) return value.get<double>();
  return named<double>(
      value,
      {{"inf", Limits::infinity()}, {"-inf", -Limits::infinity()}, {"nan", Limits::quiet_NaN()}});
}

size_t slot(const json& value) {
  TORCH_CHECK(value.is_number_unsigned(), value.dump(), " is not an index");
  return value.get<size_t>();
}

// Each of these parsers gives an empty function for a value of another kind.

Argument parse_integer(const json& value) {
  if (value.is_number_integer()) return constant(value.get<int64_t>());
  if (value.contains("int")) return parse_integer(value["int"]);
  if (!value.contains("int_slot")) return {};
  return [i = slot(value["int_slot"])](const Slots& slots) { return IValue(slots.integers[i]); };
}

Argument parse_number(const json& value) {
  if (value.is_boolean()) return constant(value.get<bool>());
  if (value.is_number_float()) return constant(value.get<double>());
  if (value.is_number_unsigned()) return constant(c10::Scalar(value.get<uint64_t>()));
  if (value.contains("float")) return constant(real(value["float"]));
  if (value.contains("complex")) {
    const json& parts = value["complex"];
    return constant(c10::complex<double>(real(parts.at(0)), real(parts.at(1))));
  }
  if (!value.contains("float_slot")) return parse_integer(value);
  return [i = slot(value["float_slot"])](const Slots& slots) { return IValue(slots.reals[i]); };
}

// The dispatcher passes these as integers.
Argument parse_enumeration(const json& value) {
  if (value.contains("dtype")) return constant(to_torch(value["dtype"].get<std::string>()));
  if (value.contains("layout")) {
    return constant(named<c10::Layout>(value["layout"], {{"strided", c10::kStrided}}));
  }
  if (!value.contains("memory_format")) return {};
  using Format = c10::MemoryFormat;
  return constant(
      named<Format>(value["memory_format"], {{"contiguous_format", Format::Contiguous},
                                             {"preserve_format", Format::Preserve},
                                             {"channels_last", Format::ChannelsLast},
                                             {"channels_last_3d", Format::ChannelsLast3d}}));
}

class Parser {
 public:
  explicit Parser(size_t tensor_count) : tensor_count_(tensor_count) {}

  // `length` is the N of `int[N]`, which one number may stand for.
  [[nodiscard]] Argument parse(const json& value, const c10::TypePtr& type,
                               std::optional<int32_t> length) const {
    Argument argument = try_parse(value, type, length);
    TORCH_CHECK(argument, "expected ", type->str(), ", found ", value.dump());
    return argument;
  }

 private:
  [[nodiscard]] Argument try_parse(const json& value, const c10::TypePtr& type,
                                   std::optional<int32_t> length) const {
    switch (type->kind()) {
      case TypeKind::OptionalType:
        return value.is_null() ? constant({}) : try_parse(value, type->containedType(0), length);
      case TypeKind::ListType:
        if (value.is_array()) return parse_list(value, type->containedType(0));
        return length ? parse_list(json::array_t(*length, value), type->containedType(0)) : nullptr;
      case TypeKind::TensorType:
        return parse_tensor(value);
      case TypeKind::NumberType:
        return parse_number(value);
      case TypeKind::IntType:
      case TypeKind::SymIntType:
        if (value.is_boolean()) return constant(int64_t{value.get<bool>()});
        if (Argument integer = parse_integer(value)) return integer;
        return parse_enumeration(value);
      case TypeKind::FloatType:
      case TypeKind::SymFloatType:
        return parse_number_as(value, [](const c10::Scalar& x) { return x.toDouble(); });
      case TypeKind::BoolType:
      case TypeKind::SymBoolType:
        return parse_number_as(value, [](const c10::Scalar& x) { return x.toBool(); });
      case TypeKind::ComplexType:
        return parse_number_as(value, [](const c10::Scalar& x) { return x.toComplexDouble(); });
      case TypeKind::AnyType:  // a collective's group, which a graph can only name
      case TypeKind::StringType:
        return value.contains("string") ? constant(value["string"].get<std::string>()) : nullptr;
      case TypeKind::DeviceObjType:
        if (!value.contains("device")) return {};
        return constant(c10::Device(value["device"].get<std::string>()));
      default:
        return {};
    }
  }

  template <class Function>
  static Argument parse_number_as(const json& value, Function convert) {
    Argument number = parse_number(value);
    return number ? converted(std::move(number), convert) : nullptr;
  }

  [[nodiscard]] Argument parse_tensor(const json& value) const {
    if (value.is_null()) return constant(at::Tensor());
    if (!value.contains("tensor")) {
      // A wrapped number takes part in type promotion as the Python number did.
      return parse_number_as(
          value, [](const c10::Scalar& x) { return at::native::wrapped_scalar_tensor(x); });
    }
    const size_t i = slot(value["tensor"]);
    TORCH_CHECK(i < tensor_count_, "there is no tensor ", i, " among ", tensor_count_);
    return [i](const Slots& slots) { return IValue(slots.tensors[i]); };
  }

  [[nodiscard]] Argument parse_list(const json& values, const c10::TypePtr& item_type) const {
    std::vector<Argument> items;
    for (const json& value : values) items.push_back(parse(value, item_type, std::nullopt));
    return [items = std::move(items), item_type](const Slots& slots) {
      c10::impl::GenericList list(item_type);
      list.reserve(items.size());
      for (const Argument& item : items) list.push_back(item(slots));
      return IValue(list);
    };
  }

  size_t tensor_count_;
};

}  // namespace

Argument parse_argument(const json& value, const c10::Argument& parameter, size_t tensor_count) {
  try {
    return Parser(tensor_count).parse(value, parameter.type(), parameter.N());
  } catch (const c10::Error& error) {
    TORCH_CHECK(false, "argument '", parameter.name(), "': ", error.msg());
  }
}

}  // namespace graphopt::bridge
