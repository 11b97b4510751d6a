#pragma once

#include <dlpack/dlpack.h>

#include "graphopt/type.h"

namespace graphopt {

inline DLDataType to_dlpack(DType dtype) {
  DLDataTypeCode code = kDLFloat;
  if (is_integer(dtype)) code = kDLInt;
  if (dtype == DType::U8 || (dtype >= DType::U16 && dtype <= DType::U64)) code = kDLUInt;
  if (dtype >= DType::C32 && dtype <= DType::C128) code = kDLComplex;
  if (dtype == DType::Bool) code = kDLBool;
  if (dtype == DType::BF16) code = kDLBfloat;
  if (dtype == DType::F8E4M3) code = kDLFloat8_e4m3fn;
  if (dtype == DType::F8E5M2) code = kDLFloat8_e5m2;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * byte_size(dtype)), 1};
}

inline std::optional<DType> from_dlpack(DLDataType type) {
  for (int i = 0; i <= static_cast<int>(DType::F8E5M2); ++i) {
    const DLDataType known = to_dlpack(static_cast<DType>(i));
    if (known.code == type.code && known.bits == type.bits) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace graphopt
