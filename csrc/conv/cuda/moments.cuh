// The moments of the results that a thread writes, and of a block's threads together.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/moments.h"

namespace jaxconv::conv {

// About the first value, until the centre is moved.
template <int kChannels>
struct RunningMoments {
  using Values = cuda::Floats<kChannels>;

  Values centre{}, deviations{}, squares{};
  float count = 0;

  // Those that the bits of `inside` name. If there are any, the first is among them.
  template <int kCount>
  __device__ __forceinline__ void add(const Values (&values)[kCount], uint32_t inside) {
    if (count == 0) centre = values[0];
    count += __popc(inside);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        const float deviation = values[j][c] - centre[c];
        if (inside & 1 << j) deviations[c] += deviation, squares[c] += deviation * deviation;
      }
    }
  }

  // Over many values, an outlier among the first would otherwise spoil the variance.
  __device__ __forceinline__ void centre_on_mean() {
    const float share = __fdividef(1, count);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float moved = fmaf(deviations[c], share, centre[c]), shift = moved - centre[c];
      squares[c] += shift * (shift * count - 2 * deviations[c]);
      deviations[c] -= shift * count, centre[c] = moved;
    }
  }

  // With no values, its centre may be anything.
  __device__ __forceinline__ PartialMoments of_channel(int c) const {
    return {count ? centre[c] : 0, deviations[c], squares[c], count};
  }
};

template <int kChannels>
struct JointMoments {
  MomentSums sums[kChannels];
  cuda::Floats<kChannels> origin;

  __device__ __forceinline__ void operator+=(const RunningMoments<kChannels>& m) {
    if (sums[0].count == 0) origin = m.centre;
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] += MomentSums::of(m.of_channel(c), origin[c]);
  }

  __device__ __forceinline__ void store(PartialMoments* to) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) to[c] = sums[c].as_part(origin[c]);
  }
};

}  // namespace jaxconv::conv
