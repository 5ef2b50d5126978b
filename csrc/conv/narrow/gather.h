// The narrow kernel that writes an output, or an input's gradient.
#pragma once

#include "conv/narrow/tiling.h"

namespace jaxconv::conv::narrow {

// Rows are pixels, and columns are target channels.
inline constexpr WarpTile kGatherTiles[] = {{4, 1}, {8, 1}, {8, 2}, {4, 4}, {8, 3}, {8, 4}, {4, 8}};

inline constexpr int kMaxPhases = 8;

// The input positions with one remainder by the stride, and the taps that reach them. An output has
// a single phase.
struct Phase {
  struct Taps {
    int first, step;        // in the kernel
    int place, place_step;  // in the source's box
    int count;
  } taps[kMaxRank];
  int shift[kAxes];  // of the target
  int units, steps;  // of one slice; a step is two units
};

struct Gather {
  DType dtype;
  int warp_tile;  // of kGatherTiles
  Tiling tiling;
  bool transposed;  // the kernel's output channels are the source's
  int kernel_extent[kMaxRank], instances;
  Phase phases[kMaxPhases];
  int phase_count, most_steps;
  int jobs;  // the slabs of all tiles
  Divisor jobs_per_instance;
  int blocks, warps;

  const void *source, *kernel;
  void* target;
  cuda::TensorMap source_map, target_map;
  Finish finish;
  // What `pack` writes: the units' offsets as [phase][step][2], and the kernel in the order that
  // lanes read it, as [instance][slab][band][phase][slice][step][column][lane][2][2].
  int* unit_offsets;
  uint32_t* weights;

  // Shared memory holds the source's buffers, and then one for the target.
  JAXCONV_INLINE int buffer_bytes() const {
    return kBuffers * tiling.source.bytes + tiling.target.bytes;
  }
  int shared_bytes() const { return buffer_bytes() + kArrivalBytes; }
  JAXCONV_INLINE int unit_offset_count() const { return phase_count * most_steps * 2; }
  // In pairs of elements.
  JAXCONV_INLINE int64_t weight_count() const {
    const Bands& b = tiling.bands;
    return int64_t(instances) * b.slabs.value * b.per_slab * phase_count * b.slices.value *
           most_steps * b.width * kUnit;
  }
  int64_t workspace_bytes() const {
    return round_up(unit_offset_count() * 4, kWorkspaceAlignment) + weight_count() * 4;
  }
};

// Every way to run the pass, in no order.
std::vector<Rated<Gather>> gathers_for(const Pass& pass, const cuda::Device& device);

void run(const Gather& gather, const Tensors& tensors, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::narrow
