// What a norm's forward pass saves of each group for its backward pass. Host and device code.
#pragma once

#include "device/root.h"

namespace jaxconv::norm {

// A number, and what rounding it has dropped.
template <class Real>
struct Rounded {
  Real value, remainder;

  static JAXCONV_INLINE Rounded sum(Real a, Real b) {
    const Real value = a + b, of_b = value - a;
    return {value, (a - (value - of_b)) + (b - of_b)};
  }

  JAXCONV_INLINE Rounded plus(Real term) const {
    const Rounded total = sum(value, term);
    return {total.value, total.remainder + remainder};
  }
};

// Without the mean's remainder, every element of a group's dx would be off by the same amount.
// Beside a large mean, that adds up in the gradients of the layer before.
template <class Real>
struct Statistics {
  Rounded<Real> mean;
  Real inverse_deviation;
};

// [group][mean, 1 / deviation, remainder]. Programs of earlier releases have no remainder.
struct StatisticsTable {
  void* data;
  int width;

  template <class Real>
  JAXCONV_INLINE Statistics<Real> load(int64_t group) const {
    const Real* row = static_cast<const Real*>(data) + group * width;
    return {{row[0], width > 2 ? row[2] : 0}, row[1]};
  }

  // Unless the call has no table.
  template <class Real>
  JAXCONV_INLINE void store(int64_t group, Statistics<Real> found) const {
    if (!data) return;
    Real* row = static_cast<Real*>(data) + group * width;
    row[0] = found.mean.value, row[1] = found.inverse_deviation;
    if (width > 2) row[2] = found.mean.remainder;
  }
};

}  // namespace jaxconv::norm
