// The layout that this compilation is for, and where its stream's positions lie in the tensors.
#pragma once

#include "conv/dense/tiles.cuh"
#include "conv/dense/wgmma/layout.h"
#include "device/cuda/sm90.cuh"

namespace jaxconv::conv::wgmma {

using cuda::kWarp;

inline constexpr Layout kLayout{JAXCONV_CONSTANTS};
__constant__ const Phase kPhases[]{JAXCONV_PHASES};
__constant__ const View kViews[]{JAXCONV_VIEWS};
__constant__ const Tap kTaps[]{JAXCONV_TAPS};

using T = cuda::Element<kLayout.dtype>;
using Weight = cuda::Element<kLayout.kernel_dtype>;
inline constexpr bool kIsScaled = kLayout.is_scaled(), kIsFp8 = kLayout.is_fp8,
                      kConverts = kLayout.converts();
// What the tensor cores multiply, as a rule.
using Half = std::conditional_t<sizeof(T) == 4, cuda::Float16, T>;
using Operand = std::conditional_t<kIsFp8, cuda::Float8, Half>;

inline constexpr int kPieceChannels = kPieceBytes / sizeof(Operand),
                     kStepDepth = kLayout.step_depth();
inline constexpr int kVectorChannels = cuda::kVectorBytes / sizeof(T),
                     kPieceVectors = kPieceChannels / kVectorChannels;  // in the tensor
using Piece = cuda::Floats<kPieceChannels>;

inline constexpr int kSlice = kLayout.slice, kSlices = kLayout.slices(), kBands = kLayout.bands;
inline constexpr int kSourceChannels = kLayout.source.channels,
                     kTargetChannels = kLayout.target.channels;
inline constexpr int kGroups = kLayout.groups, kBandSets = kLayout.band_sets(),
                     kTiles = kLayout.tiles, kRuns = kLayout.runs, kNeighbours = kLayout.neighbours;
inline constexpr int kItems = int(kLayout.items()), kParts = kLayout.parts;

// Calls `body` with an index from [kBegin, kEnd) as a constant, in a branch for each. So a loop
// that names registers need not be unrolled. That matters, since all warps' loops together must fit
// the instruction cache: beyond about 2,000 instructions, fetching them bounds a kernel.
template <int kBegin, int kEnd, class Body>
__device__ __forceinline__ void branch_to(int index, Body&& body) {
  constexpr int kMiddle = (kBegin + kEnd) / 2;
  if constexpr (kEnd - kBegin <= 1)
    body(kBegin);
  else if (index < kMiddle)
    branch_to<kBegin, kMiddle>(index, body);
  else
    branch_to<kMiddle, kEnd>(index, body);
}

// The stream position of one of a tile's columns, from the tile's first.
__device__ __forceinline__ int position_of_column(unsigned column) {
  constexpr int kGroupRows = kLayout.group_rows;
  return column / kGroupColumns * kGroupRows + column % kGroupColumns;
}

template <bool kIsSource, int kAxis>
__device__ __forceinline__ void move_along(int index, const int (&origin)[kAxes], int& pixel,
                                           bool& is_inside) {
  constexpr Side kSide = kIsSource ? kLayout.source : kLayout.target;
  constexpr int kStep = kSide.steps[kAxis], kExtent = kSide.extents[kAxis];
  constexpr int kMode = kIsSource ? kLayout.modes[kAxis] : kZeros;
  constexpr int kRepeats = kIsSource ? kLayout.repeats[kAxis] : 1;
  const Position<kExtent, kMode, kRepeats> at(index * kStep + origin[kAxis]);
  is_inside &= at.is_inside(), pixel = pixel * at.kStored + at.stored();
}

// A *pixel* is a position in a whole tensor, across its samples. It is -1 outside. Runs count
// through all instances.
template <bool kIsSource>
__device__ __forceinline__ int pixel_at(int run, unsigned position, const int (&origin)[kAxes]) {
  constexpr int kSamples = kLayout.samples, kStripColumns = kLayout.strip_columns;
  const int column = take(position, kLayout.columns), line = take(position, kLayout.lines);
  const int strip = take(position, kLayout.strips), plane = take(position, kLayout.planes);
  bool is_inside = position < kSamples && (kIsSource || column < kStripColumns);
  int pixel = run * kSamples + position;
  move_along<kIsSource, 0>(plane, origin, pixel, is_inside);
  move_along<kIsSource, 1>(line, origin, pixel, is_inside);
  move_along<kIsSource, 2>(strip * kStripColumns + column, origin, pixel, is_inside);
  return is_inside ? pixel : -1;
}

inline constexpr int kPixelChannels = kLayout.pixel_channels(),
                     kHeadChannels = kLayout.head_channels();
inline constexpr int kJoinHead = kLayout.join_head, kJoinPeriod = kLayout.join_period;
inline constexpr bool kJoinsPixels = kJoinHead && !kHeadChannels;

// A pixel of such a source's head has this bit set.
inline constexpr int kInHead = 1 << 30;

__device__ __forceinline__ int pixel_in_part(int pixel) {
  bool is_head;
  const int own = index_in_part<unsigned>(pixel, kJoinHead / kPixelChannels,
                                          kJoinPeriod / kPixelChannels, is_head);
  return pixel < 0 ? -1 : own | is_head * kInHead;
}

// The channel at a place in a row. The vectors of a piece come from equal parts of the channels, so
// that each load of a warp takes whole sectors.
__device__ __forceinline__ int channel_at(int place, int width) {
  if (!kConverts) return place;
  return place / kPieceChannels * kVectorChannels + place % kVectorChannels +
         place / kVectorChannels % kPieceVectors * (width / kPieceVectors);
}

// Where 16 bytes of a row lie, under wgmma's 128-byte swizzle.
__device__ __forceinline__ int swizzled(int row, int piece) {
  return row * kRowBytes + (piece ^ row % 8) * 16;
}

}  // namespace jaxconv::conv::wgmma
