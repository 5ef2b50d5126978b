#pragma once

#include <ostream>
#include <string_view>
#include <type_traits>

#include "device/arithmetic.h"
#include "device/error.h"

namespace jaxconv {

enum class DType { kFloat16, kBFloat16, kFloat32, kFloat64, kByte };

inline constexpr std::string_view kDTypeNames[] = {"float16", "bfloat16", "float32", "float64",
                                                   "uint8"};

JAXCONV_INLINE constexpr int size_of(DType dtype) {
  return dtype == DType::kByte      ? 1
         : dtype == DType::kFloat64 ? 8
         : dtype == DType::kFloat32 ? 4
                                    : 2;
}

// The type of sums and statistics.
JAXCONV_INLINE constexpr DType accumulator_of(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

inline DType parse_dtype(std::string_view name) {
  for (int i = 0; i <= int(DType::kByte); ++i) {
    if (kDTypeNames[i] == name) return DType(i);
  }
  fail("unsupported dtype ", name);
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << kDTypeNames[int(dtype)];
}

// Carries a type into a generic lambda.
template <class T>
struct Tag {
  using Type = T;
};

// Calls `body` with an index from [kBegin, kEnd) as a constant.
template <int kBegin, int kEnd, class Body>
void with_index(int index, Body&& body) {
  if (index == kBegin) return body(std::integral_constant<int, kBegin>{});
  if constexpr (kBegin + 1 < kEnd) with_index<kBegin + 1, kEnd>(index, body);
}

}  // namespace jaxconv
