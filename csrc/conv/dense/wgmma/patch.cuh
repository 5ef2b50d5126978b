// Which part of the target an item of a gathering kernel is, and which consumer has it.
#pragma once

#include "conv/dense/wgmma/ring.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kPhaseCount = kLayout.phases, kTapCount = kLayout.taps,
                     kViewCount = kLayout.views;
inline constexpr bool kAlternates = kBands == 1;

// One band of a tile of the target.
struct Patch {
  int run, tile, phase, group, band, part;

  // Of this part, or of a later one. A phase's chunks go by slices, and then by views.
  __device__ __forceinline__ int first_chunk(int later_parts = 0) const {
    return unsigned(kSlices * kPhases[phase].views * (part + later_parts)) / kParts;
  }
  // The same for the packed weights, which have a tap where a chunk has a view.
  __device__ __forceinline__ int first_weights(int later_parts = 0) const {
    const Phase& own = kPhases[phase];
    if (kParts == 1) return later_parts * own.taps * kSlices;
    const unsigned chunk = first_chunk(later_parts), views = own.views;
    return chunk / views * own.taps + kViews[own.first_view + chunk % views].first_tap -
           own.first_tap;
  }

  __device__ __forceinline__ int pixel_of(int column) const {
    constexpr int kTilePitch = kLayout.tile_pitch();
    return pixel_at<false>(run, tile * kTilePitch + position_of_column(column),
                           kPhases[phase].origin);
  }
  __device__ __forceinline__ int64_t partial_row() const {
    return (int64_t(run) * kTiles + tile) * kPhaseCount + phase;
  }
};

// Its band is the first of the block's.
__device__ __forceinline__ Patch patch_of(unsigned item) {
  Patch p;
  p.part = take(item, kParts);
  p.band = take(item, kBandSets) * kBands, p.group = take(item, kGroups);
  const int turn = take(item, kPhaseCount);
  // Phases differ in their taps, so a block gets another one in each wave.
  p.phase = (turn + item / max(gridDim.x / (kBandSets * kGroups * kPhaseCount), 1u)) % kPhaseCount;
  p.tile = take(item, kTiles), p.run = item;
  return p;
}

__device__ __forceinline__ int band_among_all(const Patch& p) {
  return (int(unsigned(p.run) / kRuns) * kGroups + p.group) * kBandSets * kBands + p.band;
}

// A consumer's items, and the band that it has of each.
struct Turns {
  int consumer;

  __device__ __forceinline__ int first() const {
    return blockIdx.x + kAlternates * consumer * gridDim.x;
  }
  __device__ __forceinline__ int step() const { return (kAlternates ? kConsumers : 1) * gridDim.x; }
  __device__ __forceinline__ Patch patch(int item) const {
    Patch p = patch_of(item);
    p.band += !kAlternates * consumer;
    return p;
  }
};

}  // namespace jaxconv::conv::wgmma
