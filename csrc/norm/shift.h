// A norm reads its data once for both moments: it sums the deviations from a *shift*, and their
// squares. The shift is a guess at the mean. Where the sums show that it was a bad one, as beside
// outliers, they are made again about the mean that they give. Host and device code.
//
// Unlike a sum of centred data, that of the deviations grows with its count. Its last roundings
// would show in the gradient of a batch or instance norm's scale, so they are float64's.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv::norm {

// The median of three values, without the bits that their range makes small. Subtracting those
// would round all large deviations the same way, and so move the mean.
template <class Real>
JAXCONV_INLINE Real shift_among(Real a, Real b, Real c) {
  const Real low = lesser(a, b), high = greater(a, b), median = greater(low, lesser(high, c));
  const Real large = 64 * (greater(high, c) - lesser(low, c));
  return (median + large) - large;
}

// Whether the variance would lose over four bits to cancellation. On normal data, that takes a
// median of three that is 3.9 deviations off, which one in 50 million is.
template <class Real>
JAXCONV_INLINE bool is_far_off(Real deviations, Real squares, Real count) {
  return deviations / count * deviations > Real(15.0 / 16) * squares;
}

}  // namespace jaxconv::norm
