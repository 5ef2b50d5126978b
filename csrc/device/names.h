// Dtypes and activations as text. Host code.
#pragma once

#include <algorithm>
#include <string_view>

#include "device/activation.h"
#include "device/dtype.h"
#include "device/error.h"

namespace jaxconv {

inline constexpr std::string_view kDTypeNames[] = {"float16", "bfloat16", "float32", "float64",
                                                   "uint8"};
#define JAXCONV_ROW(kind, name) name,
inline constexpr std::string_view kActivationNames[] = {JAXCONV_ACTIVATIONS(JAXCONV_ROW)};
#undef JAXCONV_ROW

template <class Enum, size_t kCount>
Enum parse(const std::string_view (&names)[kCount], const char* kind, std::string_view name) {
  const size_t index = std::find(names, names + kCount, name) - names;
  require(index < kCount, "unknown ", kind, " '", name, "'");
  return Enum(index);
}

inline DType parse_dtype(std::string_view name) { return parse<DType>(kDTypeNames, "dtype", name); }

inline Activation parse_activation(std::string_view name) {
  return parse<Activation>(kActivationNames, "activation", name);
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << kDTypeNames[int(dtype)];
}

inline std::ostream& operator<<(std::ostream& out, Activation activation) {
  return out << kActivationNames[int(activation)];
}

}  // namespace jaxconv
