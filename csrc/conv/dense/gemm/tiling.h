// How both implicit-GEMM kernels cut a convolution into what one block holds in shared memory.
//
// A tile is a box of the `target` tensor's pixels, with the box of `source` pixels that its windows
// cover. A *unit* is 8 channels of the source as one tap sees them. Since a tap only shifts the
// view, a unit is a fixed offset from a pixel's address, whatever the rank, stride and dilation.
#pragma once

#include "conv/dense/estimates.h"
#include "conv/engine.h"
#include "device/cuda/device.h"
#include "device/cuda/sm90_tensor_map.h"
#include "device/divisor.h"

namespace jaxconv::conv::gemm {

inline constexpr int kAxes = 1 + kMaxRank;  // the samples of one instance come first
inline constexpr int kUnit = 8;             // channels
inline constexpr int kStep = 16;            // the rows, and the depth, of one matrix instruction
inline constexpr int kChunkBytes = 16;
inline constexpr int kMaxWarps = 8;
inline constexpr int kGroupWarps = 4;
inline constexpr int kBuffers = 2;
inline constexpr int kArrivalBytes = kBuffers * 8;  // at the end of shared memory

// A warp's accumulators, in matrices of 16 x 8.
struct WarpTile {
  int rows, columns;
  int at_once = 0;  // columns that a group of warps multiplies in one instruction, on sm_90 only

  JAXCONV_INLINE constexpr int matrices() const { return rows * columns; }
  // Of kMaxWarps each, on one multiprocessor. This sets the registers that a thread may use.
  JAXCONV_INLINE constexpr int blocks() const {
    return at_once ? 1 : matrices() <= 4 ? 3 : matrices() <= 18 ? 2 : 1;
  }
};

struct Span {
  int first, end;
};

struct Shift {
  int along[kAxes];
};

// The pixels of a tensor that a tile holds. In shared memory they are [panel][pixel][chunk]. A
// panel has an odd number of chunks or is swizzled, so that one chunk of 8 pixels in a row fills
// the banks.
struct Box {
  int extent[kAxes], channels;  // of the tensor
  Divisor size[kAxes];
  // Pixel i of tile t is at start + t * step + i * scale in the tensor.
  int start[kAxes], step[kAxes], scale[kAxes];
  int pixels;  // in shared memory, which may round the box up
  Divisor chunks, panel_chunks;
  int panels, pixel_pitch, panel_pitch, swizzle_mask, bytes;
  int mapped_bytes;  // what TMA moves; 0 if threads copy the box

  // Offsets of pixels, of a band's first chunk and of chunks within a band add up. Swizzle the sum.
  JAXCONV_INLINE int chunk_offset(int chunk) const {
    const int within = panel_chunks.take(chunk);
    return chunk * panel_pitch + within * kChunkBytes;
  }
  JAXCONV_INLINE int swizzled(int offset) const { return offset ^ (offset >> 3 & swizzle_mask); }

  // In shared memory, from one position of `axis` to the next.
  JAXCONV_INLINE int pitch(int axis) const {
    int pitch = pixel_pitch;
    for (int i = axis + 1; i < kAxes; ++i) pitch *= size[i].value;
    return pitch;
  }
};

// A warp works on a *band* of one group's target channels, and a block on a *slab* of bands: either
// of one group, or one from each of several groups. It takes their source channels in *slices*.
// Groups narrower than a matrix are merged into one whose kernel is block-diagonal.
struct Bands {
  int sources, targets;  // channels of a merged group
  int width, slice;      // channels of a band, and of a band's slice
  int per_slab, groups_per_slab;
  int source_step, target_step;  // channels from one band of a slab to the next
  Divisor slabs, slabs_per_group, slices;
};

struct Tiling {
  Divisor tiles[kAxes];
  int stride[kAxes];  // source positions per target position
  Box source, target;
  Bands bands;
  int group_sources, group_targets;  // channels of a real group
  int kernel_pitch[3];

  // The index of a weight. `in` counts within its group.
  JAXCONV_INLINE int kernel_index(int out, int tap, int in) const {
    return out * kernel_pitch[0] + tap * kernel_pitch[1] + in * kernel_pitch[2];
  }

  JAXCONV_INLINE int tiles_per_instance() const {
    return tiles[0].value * tiles[1].value * tiles[2].value * tiles[3].value;
  }

  JAXCONV_INLINE Span source_channels(int slab, int slice) const {
    const int group = bands.slabs_per_group.quotient(slab) * bands.groups_per_slab;
    return {group * bands.sources + slice * bands.slice,
            lesser((group + bands.groups_per_slab) * bands.sources, source.channels)};
  }

  JAXCONV_INLINE Span target_channels(int slab) const {
    const int part = bands.slabs_per_group.take(slab), group = slab * bands.groups_per_slab;
    return {group * bands.targets + part * bands.per_slab * bands.width,
            lesser((group + bands.groups_per_slab) * bands.targets, target.channels)};
  }

  // Where a target pixel's window starts in the source's box. Pixels past the box get the first.
  JAXCONV_INLINE int window_offset(int pixel) const {
    int offset = 0;
    for (int i = kAxes - 1; i >= 0; --i)
      offset += target.size[i].take(pixel) * stride[i] * source.pitch(i);
    return pixel ? 0 : offset;
  }
};

// What one candidate asks for.
struct Request {
  int pixels;  // at most, in the target's box
  int band_width, bands_per_slab, slices;
};

// Nothing if the bands do not divide the channels in that way. The source is the input, except for
// a pass that writes it, whose tiles then hold one phase of the stride at a time.
std::optional<Tiling> tile(const Pass& pass, const Request& request, const cuda::Device& device);

// For one panel of a box that has `mapped_bytes`.
cuda::TensorMap map_of(const Box& box, const void* tensor, DType dtype, int instances);

// How many blocks one multiprocessor holds.
int resident_blocks(WarpTile tile, int warps, int shared_bytes, const cuda::Device& device);

}  // namespace jaxconv::conv::gemm
