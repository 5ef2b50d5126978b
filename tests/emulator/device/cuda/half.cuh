// Stands in for the header of that name in csrc.
#pragma once

#include "intrinsics.h"

namespace jaxconv::cuda {

// A 16-bit float with so many bits of mantissa.
template <int kMantissa>
struct ShortFloat {
  static constexpr int kTop = (1 << (15 - kMantissa)) - 1, kBias = kTop / 2, kOne = 1 << kMantissa;
  uint16_t bits;

  ShortFloat() = default;
  explicit ShortFloat(float value) {
    const int exponent = value ? std::clamp(std::ilogb(value), 1 - kBias, kBias + 1) : 1 - kBias;
    const double steps = std::nearbyint(std::ldexp(std::fabs(value), kMantissa - exponent));
    const double magnitude = min<double>((exponent + kBias - 1) * kOne + steps, kTop * kOne);
    bits = std::isnan(value) ? 0x7fff : std::signbit(value) << 15 | int(magnitude);
  }

  explicit operator float() const {
    static const std::vector<float> values = [] {
      std::vector<float> all;
      for (int i = 0; i < 1 << 15; ++i) {
        const int exponent = i / kOne, fraction = i % kOne;
        all.push_back(exponent == kTop ? (fraction ? NAN : INFINITY)
                                       : std::ldexp(fraction + (exponent ? kOne : 0),
                                                    max(exponent, 1) - kBias - kMantissa));
      }
      return all;
    }();
    return bits >> 15 ? -values[bits & 0x7fff] : values[bits];
  }

  static uint32_t pair(float low, float high) {
    return ShortFloat(low).bits | uint32_t(ShortFloat(high).bits) << 16;
  }
};

using Float16 = ShortFloat<10>;
using BFloat16 = ShortFloat<7>;

}  // namespace jaxconv::cuda
