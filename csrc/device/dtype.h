#pragma once

#include "device/arithmetic.h"

namespace jaxconv {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kByte };

JAXCONV_INLINE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kByte: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32: return 4;
    case DType::kFloat64: return 8;
  }
  __builtin_unreachable();
}

// The type of sums and statistics.
JAXCONV_INLINE constexpr DType accumulator_of(DType dtype) {
  return size_of(dtype) < 4 ? DType::kFloat32 : dtype;
}

// Carries a type into a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

}  // namespace jaxconv
