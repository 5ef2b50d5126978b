// What all norms share. Host and device code.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv {

// From a variance to 1 / deviation.
template <class Real>
struct Root {
  Real epsilon;
  Real ceiling;  // that a floor under the root sets; otherwise infinite

  template <class Other>
  JAXCONV_INLINE Root<Other> as() const {
    return {Other(epsilon), Other(ceiling)};
  }
  JAXCONV_INLINE Real capped(Real inverse_deviation) const {
    return inverse_deviation > ceiling ? ceiling : inverse_deviation;
  }
  // If so, the deviation has no derivative.
  JAXCONV_INLINE bool is_capped(Real inverse_deviation) const {
    return inverse_deviation == ceiling;
  }
};

}  // namespace jaxconv
