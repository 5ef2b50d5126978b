// What an axis's padding holds. Host and device code.
#pragma once

#include "device/arithmetic.h"

namespace jaxconv::conv {

// As `jnp.pad` names them. Exported programs store their numbers.
enum PaddingMode : int { kZeros, kWrap, kReflect, kEdge };

// Where a position's value lies in the tensor. Among zeros, or past one image of the tensor, that
// is outside.
template <class Index>
JAXCONV_INLINE constexpr Index mapped(Index position, Index extent, int mode) {
  const bool is_below = position < 0, is_above = position >= extent;
  switch (PaddingMode(mode)) {
    case kZeros: break;
    case kWrap: return is_below ? position + extent : is_above ? position - extent : position;
    case kReflect: return is_below ? -position : is_above ? 2 * extent - 2 - position : position;
    case kEdge: return is_below ? 0 : is_above ? extent - 1 : position;
  }
  return position;
}

}  // namespace jaxconv::conv
