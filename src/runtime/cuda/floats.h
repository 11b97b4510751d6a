// The four float types, as routines read and write them.
#pragma once

#include <stdexcept>

#include "runtime/cuda/float_type.h"
#include "runtime/cuda/halves.h"
#include "runtime/routine.h"

namespace graphopt::runtime::cuda {

inline Float float_of(DLDataType dtype) {
  if (dtype.code == kDLBfloat) return Float::BF16;
  if (dtype.code != kDLFloat) throw std::invalid_argument("this routine takes only floats");
  if (dtype.bits == 16) return Float::F16;
  return dtype.bits == 32 ? Float::F32 : Float::F64;
}

// Where `type` is a constant, these are single instructions.
template <class T>
GRAPHOPT_DEVICE T read(Float type, const void* data, i64 at) {
  if (type == Float::F32) return static_cast<const f32*>(data)[at];
  if (type == Float::F64) return static_cast<T>(static_cast<const f64*>(data)[at]);
  const u16 bits = static_cast<const u16*>(data)[at];
  return type == Float::F16 ? from_f16(bits) : from_bf16(bits);
}

template <class T>
GRAPHOPT_DEVICE void write(Float type, void* data, i64 at, T value) {
  const auto single = static_cast<f32>(value);
  if (type == Float::F64) {
    static_cast<f64*>(data)[at] = value;
  } else if (type == Float::F32) {
    static_cast<f32*>(data)[at] = single;
  } else {
    static_cast<u16*>(data)[at] = type == Float::F16 ? to_f16(single) : to_bf16(single);
  }
}

// The 0 or 1 by which NVIDIA's libraries scale a result: a double for doubles, and else a float.
inline const void* factor(Float type, bool is_one) {
  static constexpr f32 kSingle[] = {0, 1};
  static constexpr f64 kDouble[] = {0, 1};
  if (type == Float::F64) return &kDouble[is_one ? 1 : 0];
  return &kSingle[is_one ? 1 : 0];
}

}  // namespace graphopt::runtime::cuda
