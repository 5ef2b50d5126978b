// How a group norm is cut up for the GPU. Host and device code.
//
// A *unit* is one sample's *slab* of whole groups. A *subgrid* of blocks holds a unit in shared
// memory, one *tile* of channels and rows per block, and works through its share of the units. A
// *row* is one access along the positions: a position if channels come last, else a vector of
// positions.
#pragma once

#include "device/divisor.h"
#include "norm/problem.h"

namespace jaxconv::norm {

inline constexpr int kThreads = 256;
// Threads per multiprocessor that the kernels' register counts allow.
inline constexpr int kResidentThreads = 512;
inline constexpr int kRingChunks = 4;

// What a kernel is compiled for. Every field is as large as an int.
struct CooperativeShape {
  DType dtype, result_dtype;
  int channels_last, is_interleaved, vector;
  int has_residual, has_dskip, wants_dx, wants_dresidual, wanted_gradients;
};

struct Tiling {
  int vector;  // elements per access
  Divisor slabs;
  int slab_groups, group_channels;
  int channel_parts, row_parts;  // a subgrid has one block for each pair
  int tile_channels;
  int rows, tile_rows;
  int columns, lanes;      // threads across a tile's channels, and along its rows
  int chunks, chunk_rows;  // of each thread; at least kRingChunks
  int slots;               // rows that a thread keeps in shared memory
  int subgrids;
  int run;              // consecutive samples whose parameter gradients a block adds up
  double inverse_size;  // of a group

  JAXCONV_INLINE int subgrid_size() const { return channel_parts * row_parts; }
  JAXCONV_INLINE int slab_channels() const { return slab_groups * group_channels; }
};

// Offsets of the tables in a block's shared memory. The rows follow them.
struct SharedLayout {
  int channel_sums, group_sums, before, after, warp_sums, ring;

  JAXCONV_INLINE explicit SharedLayout(const Tiling& t) {
    channel_sums = 0;                          // double2 per channel
    group_sums = 16 * t.tile_channels;         // double2 per group
    before = group_sums + 16 * t.slab_groups;  // float4 per channel
    after = before + 16 * t.tile_channels;     // float4 per channel
    warp_sums = after + 16 * t.tile_channels;  // float2 per warp and channel
    ring = round_up(warp_sums + 8 * (kThreads / 32) * t.tile_channels, 128);
  }
};

struct Launch {
  Problem problem;
  Tiling tiling;
  double2* mailbox;
  GradientSums sums;
};

}  // namespace jaxconv::norm
