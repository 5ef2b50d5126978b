// The implicit-GEMM kernel that writes a kernel's gradient.
#pragma once

#include "conv/dense/gemm/tiling.h"

namespace jaxconv::conv::gemm {

// Rows are output channels, and a column is a unit. Nine units are a 3 x 3 window, 14 half of a
// 3 x 3 x 3 one. Float32 has the first kFloatTiles.
inline constexpr WarpTile kCorrelateTiles[] = {{1, 9},  {2, 9}, {1, 18},     {2, 14},
                                               {3, 12}, {4, 8}, {1, 36, 12}, {1, 32, 8}};
inline constexpr int kFloatTiles = 2;

struct Correlate {
  DType dtype;
  int warp_tile;  // of kCorrelateTiles
  Tiling tiling;
  Divisor kernel_extent[kMaxRank], slice_units;
  int dilation[kMaxRank], taps, instances;
  // A block's warps are [split][band][run]. Each has a run of a slice's units, and splits take
  // turns at the pixels.
  int runs, splits;
  // Blocks are [instance][part][slab][slice][piece]. Each has a piece of a slice's units, and parts
  // take turns at the tiles.
  int pieces, parts;
  // Shared memory holds the buffers and then each pixel's window, and in the end the results.
  int buffer_bytes, table_start, arrivals_start;

  const void *source, *target;
  cuda::TensorMap source_map, target_map;
  Parameter sums;  // the gradient, or a float32 row for each part

  JAXCONV_INLINE int units() const { return taps * slice_units.value; }
  int warps() const { return splits * tiling.bands.per_slab * runs; }
  int64_t blocks() const {
    return int64_t(instances) * parts * tiling.bands.slabs.value * tiling.bands.slices.value *
           pieces;
  }
  int64_t kernel_size() const {
    return int64_t(tiling.target.channels) * taps * tiling.group_sources;
  }
  int64_t workspace_bytes() const {
    return parts == 1 ? 0 : kernel_size() * instances * parts * sizeof(float);
  }
};

// Results leave through shared memory, 16 rows of a warp at a time, with the kernel's innermost
// axis innermost. The pitches, in floats, avoid bank conflicts.
JAXCONV_INLINE constexpr int exit_row_pitch(WarpTile tile) { return (tile.columns | 1) * kUnit; }
inline constexpr int kExitColumnPitch = kStep + 4;
JAXCONV_INLINE constexpr int exit_floats(WarpTile tile) {
  return tile.columns * kUnit * kExitColumnPitch;
}

// Every way to run the pass within the workspace, in no order.
std::vector<Rated<Correlate>> correlations_for(const Pass& pass, const cuda::Device& device,
                                               int64_t workspace_bytes);

void run(const Correlate& correlate, const Tensors& tensors, Workspace workspace,
         const Context& context);

}  // namespace jaxconv::conv::gemm
