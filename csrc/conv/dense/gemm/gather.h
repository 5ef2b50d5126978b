// The implicit-GEMM kernel that writes an output, or an input's gradient.
#pragma once

#include "conv/dense/gemm/tiling.h"

namespace jaxconv::conv::gemm {

// Rows are pixels, and columns are target channels.
inline constexpr WarpTile kGatherTiles[] = {{4, 1}, {8, 1},    {8, 2},    {4, 4},
                                            {8, 3}, {4, 4, 4}, {2, 8, 8}, {4, 8, 8}};

inline constexpr int kMaxPhases = 8;

// The input positions with one remainder by the stride, and the taps that reach them. An output has
// a single phase.
struct Phase {
  struct Taps {
    int first, step;        // in the kernel
    int place, place_step;  // in the source's box
    int count;
  } taps[kMaxRank];
  Shift shift;       // of the target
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
  int blocks, warps;  // a block's warps are [band][pixels]
  bool by_warp_groups;
  bool holds_weights;  // in shared memory; then a block keeps to one slab

  const void *source, *kernel;
  void *target, *result;  // They differ if the target is the activation's input.
  cuda::TensorMap source_map, target_map;
  Epilogue epilogue;
  // What `pack` writes: the units' offsets as [phase][step][2], and the kernel in the order that it
  // is read, as [instance][slab][band][phase][slice][step][column] of 16 x 8 matrices.
  int* unit_offsets;
  uint32_t* weights;

  JAXCONV_INLINE int unit_offset_count() const { return phase_count * most_steps * 2; }
  // In pairs of elements.
  JAXCONV_INLINE int weights_per_slab() const {
    const Bands& b = tiling.bands;
    return b.per_slab * phase_count * b.slices.value * most_steps * b.width * kUnit;
  }
  JAXCONV_INLINE int64_t weight_count() const {
    return int64_t(instances) * tiling.bands.slabs.value * weights_per_slab();
  }

  // Shared memory starts with the source's buffers.
  JAXCONV_INLINE int results_start() const { return kBuffers * tiling.source.bytes; }
  JAXCONV_INLINE int weights_start() const { return results_start() + tiling.target.bytes; }
  JAXCONV_INLINE int offsets_start() const {
    return weights_start() + holds_weights * 4 * weights_per_slab();
  }
  JAXCONV_INLINE int arrivals_start() const { return offsets_start() + 4 * unit_offset_count(); }
  int shared_bytes() const { return arrivals_start() + kArrivalBytes; }
  int64_t workspace_bytes() const {
    return round_up(unit_offset_count() * 4, kWorkspaceAlignment) + weight_count() * 4;
  }
};

// Every way to run the pass, in no order.
std::vector<Rated<Gather>> gathers_for(const Pass& pass, const cuda::Device& device);

// Starts the kernel that writes `unit_offsets` and `weights`.
void pack(const Gather& gather, const Context& context);

void run(const Gather& gather, const Tensors& tensors, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::gemm
