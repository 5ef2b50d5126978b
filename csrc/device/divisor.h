#pragma once

#include "device/arithmetic.h"

namespace jaxconv {

// Divides numbers from 0 to 2^31 - 1 by a multiplication and a shift.
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1, shift = 0;

  Divisor() = default;
  Divisor(int divisor) : value(divisor) {
    while ((int64_t(1) << shift) < divisor) ++shift;
    multiplier = uint32_t((((uint64_t(1) << shift) - divisor) << 32) / divisor + 1);
  }

  JAXCONV_INLINE int quotient(int n) const {
    return (uint32_t(uint64_t(uint32_t(n)) * multiplier >> 32) + n) >> shift;
  }

  // Returns n % value, and leaves n / value.
  JAXCONV_INLINE int take(int& n) const {
    const int whole = quotient(n), rest = n - whole * value;
    n = whole;
    return rest;
  }
};

}  // namespace jaxconv
