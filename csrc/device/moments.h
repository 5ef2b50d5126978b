// A channel's mean and variance, from those of parts of its positions. Host and device code.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv {

// The sums of `count` values' deviations from a centre near their mean, and of those squared.
struct alignas(16) PartialMoments {
  float centre, deviations, squares, count;
};

// The same about any part's centre. That may lie far out, so they need float64.
struct MomentSums {
  double deviations = 0, squares = 0, count = 0;

  static JAXCONV_INLINE MomentSums of(PartialMoments part, float origin) {
    const double distance = double(part.centre) - origin, moved = distance * part.count;
    return {part.deviations + moved, part.squares + distance * (2.0 * part.deviations + moved),
            part.count};
  }

  JAXCONV_INLINE void operator+=(const MomentSums& other) {
    deviations += other.deviations, squares += other.squares, count += other.count;
  }

  JAXCONV_INLINE PartialMoments as_part(float origin) const {
    const float centre = float(origin + deviations / greater(count, 1.0));
    const double shift = double(centre) - origin, moved = shift * count;
    return {centre, float(deviations - moved), float(squares + shift * (moved - 2 * deviations)),
            float(count)};
  }

  // The mean, the variance, and what rounding has dropped of the mean.
  JAXCONV_INLINE void store(float origin, float* moments) const {
    const double rest = deviations / count, variance = squares / count - rest * rest;
    moments[0] = float(origin + rest);
    moments[1] = variance < 0 ? 0 : float(variance);
    moments[2] = float(origin - double(moments[0]) + rest);
  }
};

}  // namespace jaxconv
