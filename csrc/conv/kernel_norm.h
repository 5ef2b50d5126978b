// Weight standardisation: a norm over each output channel's weights, before they are rounded. Host
// and device code.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>
#endif

#include "device/moments.h"
#include "device/parameter.h"
#include "device/root.h"

namespace jaxconv::conv {

struct KernelNorm {
  bool exists = false;
  Root<float> root = {};
  Parameter scale;  // Float32, if there is one. Its samples are the kernel's instances.

  // One channel's map.
  struct Line {
    float mean, rest, gain;  // The second is what rounding has dropped of the first.

    JAXCONV_INLINE float operator()(float weight) const { return (weight - mean - rest) * gain; }
  };

  JAXCONV_INLINE explicit operator bool() const { return exists; }

  // From a channel's first weight to its `index`th, in any layout. `pitch` leads to the next of so
  // many `channels`.
  template <class Index>
  static JAXCONV_INLINE Index offset_of(Index index, Index pitch, Index channels) {
    return index / pitch * pitch * channels + index % pitch;
  }

  // From `MomentSums::as_part`, whose centre is the mean.
  JAXCONV_INLINE Line line(const PartialMoments& all, int64_t instance, int64_t channel) const {
    const float rest = all.deviations / all.count, variance = all.squares / all.count - rest * rest;
    const float* scales = static_cast<const float*>(scale.data);
    return {all.centre, rest,
            root.capped(1 / sqrtf((variance < 0 ? 0 : variance) + root.epsilon)) *
                (scale ? scales[scale.offset(instance) + channel] : 1)};
  }
};

}  // namespace jaxconv::conv
