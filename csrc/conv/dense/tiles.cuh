// From the number of a tile, or of a place in one, to where that is stored.
#pragma once

#include "conv/gather.h"

namespace jaxconv::conv {

// Returns n % count, and leaves n / count.
__device__ __forceinline__ int take(unsigned& n, unsigned count) {
  const int rest = n % count;
  n /= count;
  return rest;
}

// A position along one axis of a tensor, which may be in its padding. See conv/gather.h.
template <int kExtent, int kMode, int kRepeats>
class Position {
 public:
  static constexpr int kStored = kExtent / kRepeats;
  // If so, a step along the axis is the same step in memory.
  static constexpr bool kIsLinear = kMode == kZeros && kRepeats == 1;

  __device__ __forceinline__ explicit Position(int position)
      : mapped_(mapped(position, kExtent, kMode)) {}

  __device__ __forceinline__ bool is_inside() const { return mapped_ < kExtent; }
  __device__ __forceinline__ int stored() const { return mapped_ / kRepeats; }

 private:
  const unsigned mapped_;
};

__device__ __forceinline__ void add(float4& sum, float4 term) {
  sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

}  // namespace jaxconv::conv
