// The dtypes that libtorch and DLPack share.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>
#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace graphopt::bridge {

struct Dtype {
  std::string_view name;
  c10::ScalarType torch;
  DLDataType dlpack;
};

inline constexpr auto dtypes = std::to_array<Dtype>({
    {"float32", c10::kFloat, {kDLFloat, 32, 1}},
    {"int64", c10::kLong, {kDLInt, 64, 1}},
    {"bfloat16", c10::kBFloat16, {kDLBfloat, 16, 1}},
    {"float16", c10::kHalf, {kDLFloat, 16, 1}},
    {"float64", c10::kDouble, {kDLFloat, 64, 1}},
    {"bool", c10::kBool, {kDLBool, 8, 1}},
    {"int8", c10::kChar, {kDLInt, 8, 1}},
    {"int16", c10::kShort, {kDLInt, 16, 1}},
    {"int32", c10::kInt, {kDLInt, 32, 1}},
    {"uint8", c10::kByte, {kDLUInt, 8, 1}},
    {"uint16", c10::kUInt16, {kDLUInt, 16, 1}},
    {"uint32", c10::kUInt32, {kDLUInt, 32, 1}},
    {"uint64", c10::kUInt64, {kDLUInt, 64, 1}},
    {"complex32", c10::kComplexHalf, {kDLComplex, 32, 1}},
    {"complex64", c10::kComplexFloat, {kDLComplex, 64, 1}},
    {"complex128", c10::kComplexDouble, {kDLComplex, 128, 1}},
    {"float8_e4m3fn", c10::kFloat8_e4m3fn, {kDLFloat8_e4m3fn, 8, 1}},
    {"float8_e4m3fnuz", c10::kFloat8_e4m3fnuz, {kDLFloat8_e4m3fnuz, 8, 1}},
    {"float8_e5m2", c10::kFloat8_e5m2, {kDLFloat8_e5m2, 8, 1}},
    {"float8_e5m2fnuz", c10::kFloat8_e5m2fnuz, {kDLFloat8_e5m2fnuz, 8, 1}},
    {"float8_e8m0fnu", c10::kFloat8_e8m0fnu, {kDLFloat8_e8m0fnu, 8, 1}},
});

inline c10::ScalarType to_torch(std::string_view name) {
  const auto* found = std::ranges::find(dtypes, name, &Dtype::name);
  TORCH_CHECK(found != dtypes.end(), "unknown dtype '", name, "'");
  return found->torch;
}

inline c10::ScalarType to_torch(DLDataType type) {
  const auto* found = std::ranges::find_if(dtypes, [&](const Dtype& each) {
    return each.dlpack.code == type.code && each.dlpack.bits == type.bits && type.lanes == 1;
  });
  TORCH_CHECK(found != dtypes.end(), "libtorch has no dtype with DLPack code ", +type.code, ", ",
              +type.bits, " bits and ", type.lanes, " lanes");
  return found->torch;
}

inline DLDataType to_dlpack(c10::ScalarType type) {
  const auto* found = std::ranges::find(dtypes, type, &Dtype::torch);
  TORCH_CHECK(found != dtypes.end(), "graphopt does not support the dtype ", type);
  return found->dlpack;
}

}  // namespace graphopt::bridge
