// How FP8 is scaled. Host and device code.
//
// The format is E4M3: three bits of mantissa, normal numbers from 2^-6 to 448, and no infinity. The
// values that share a scale are multiplied by the power of two that takes the largest finite one
// closest to 448 without passing it. An infinity becomes a NaN.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv {

inline constexpr int kFp8Mantissa = 3, kFp8Bottom = -6, kFp8Top = 8;

// Of that power, from the bits of that float32 magnitude. It and its inverse are normal floats.
JAXCONV_INLINE constexpr int fp8_exponent(uint32_t largest) {
  constexpr uint32_t kPast448 = 0x1fffff;  // It carries if the mantissa is over 1.75.
  return lesser(kFp8Top + 127 - int((largest + kPast448) >> 23), 126);
}

}  // namespace jaxconv
