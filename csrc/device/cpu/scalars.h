// The element types on the CPU.
#pragma once

#include <cstring>
#include <type_traits>

#include "device/parameter.h"

namespace jaxconv::cpu {

template <class To, class From>
JAXCONV_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  uint16_t bits;

  JAXCONV_INLINE explicit BFloat16(float value) {
    const uint32_t wide = bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  JAXCONV_INLINE explicit operator float() const { return bit_cast<float>(uint32_t(bits) << 16); }
};

struct Float16 {
  uint16_t bits;

  JAXCONV_INLINE explicit Float16(float value) {
    const float size = __builtin_fabsf(value);
    const uint32_t wide = bit_cast<uint32_t>(size);
    if (!(size < 0x1p16f)) {
      bits = value != value ? 0x7e00 : 0x7c00;
    } else if (size < 0x1p-14f) {  // Subnormal: next to 1/2, floats are 2^-24 apart too.
      bits = uint16_t(bit_cast<uint32_t>(size + 0.5f));
    } else {
      bits = (wide - (kBiasGap << 23) + 0xfff + (wide >> 13 & 1)) >> 13;
    }
    bits |= bit_cast<uint32_t>(value) >> 16 & 0x8000;
  }

  JAXCONV_INLINE explicit operator float() const {
    const uint32_t size = bits & 0x7fff, gap = size < 0x7c00 ? kBiasGap : 2 * kBiasGap;
    const float value =
        size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + (gap << 23));
    return bits & 0x8000 ? -value : value;
  }

 private:
  static constexpr uint32_t kBiasGap = 127 - 15;  // between the two exponents
};

// The type of sums and statistics.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Calls `body` with the Tag of a float type.
template <class Body>
JAXCONV_INLINE auto with_dtype(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16: return body(Tag<Float16>{});
    case DType::kBFloat16: return body(Tag<BFloat16>{});
    case DType::kFloat32: return body(Tag<float>{});
    case DType::kFloat64: return body(Tag<double>{});
    case DType::kByte: break;  // Only the workspace has it.
  }
  __builtin_trap();
}

// Element `channel` of the instance that `sample` uses, or `otherwise` if there is no parameter.
JAXCONV_INLINE double load_channel(const Parameter& from, int64_t sample, int64_t channel,
                                   double otherwise) {
  if (!from) return otherwise;
  return with_dtype(from.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    return double(RealOf<T>(static_cast<const T*>(from.data)[from.offset(sample) + channel]));
  });
}

JAXCONV_INLINE void store_element(const Parameter& to, int64_t index, double value) {
  with_dtype(to.dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    static_cast<T*>(to.data)[index] = T(RealOf<T>(value));
  });
}

}  // namespace jaxconv::cpu
