// Gathering in FP8, scaled as in device/fp8.h: each sample of the source has its power of two, and
// each target channel of the weights. A column of sums reads only its own sample's rows, so both
// powers can be taken out of the finished sums.
#pragma once

#include "conv/dense/wgmma/scaling.cuh"
#include "device/fp8.h"

namespace jaxconv::conv::wgmma {

// For each sample, the bits of its largest finite magnitude.
__device__ __forceinline__ uint32_t* largest_of_samples(const Launch& launch) {
  constexpr int kRowScales = kLayout.row_scales();
  void* found = kNeighbours & Neighbours::kLargest ? launch.neighbours.largest.data
                                                   : launch.scales + kRowScales;
  return static_cast<uint32_t*>(found);
}

// By the whole grid.
__device__ __forceinline__ void clear_largest_of_samples(const Launch& launch) {
  constexpr int kSamples = kLayout.batch();
  for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < kSamples;
       i += int64_t(gridDim.x) * blockDim.x)
    largest_of_samples(launch)[i] = 0;
}

// Of the sample that a pixel lies in. Outside the tensor, any will do.
template <bool kIsSource>
__device__ __forceinline__ int exponent_at(const Launch& launch, int pixel) {
  constexpr unsigned kPositions =
      kIsSource ? kLayout.stored_positions() : kLayout.target.positions();
  unsigned sample = max(pixel, 0) / kPositions;
  if constexpr (kIsSource && kJoinsPixels) {
    constexpr unsigned kOfHead = int64_t(kPositions) * kJoinHead / kJoinPeriod;
    sample =
        pixel >= kInHead ? (pixel - kInHead) / kOfHead : max(pixel, 0) / (kPositions - kOfHead);
  }
  return fp8_exponent(__ldcg(largest_of_samples(launch) + sample));
}

// An infinity times zero is a NaN, and `fmaxf` passes over those.
template <int kSize>
__device__ __forceinline__ float largest_finite(float so_far, const cuda::Floats<kSize>& values) {
#pragma unroll
  for (float value : values.value) so_far = fmaxf(so_far, fabsf(fmaf(value, 0, value)));
  return so_far;
}

// The product with zero keeps an infinity from saturating.
__device__ __forceinline__ uint4 to_fp8(const Piece& values, float factor) {
  auto scaled = [&](int i) { return fmaf(values[i], 0, values[i] * factor); };
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kPieceChannels; i += 4)
    words[i / 4] = cuda::Float8::quad(scaled(i), scaled(i + 1), scaled(i + 2), scaled(i + 3));
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace jaxconv::conv::wgmma
