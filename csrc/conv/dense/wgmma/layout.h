// All that a wgmma kernel is compiled for. Host and device code.
//
// The positions of a *run* of samples lie in one *stream*, as [sample][plane][strip][line][column],
// with just enough idle lines and columns between them to serve as padding. A *box* holds a stretch
// of the stream for a slice of one tensor's channels, in 16 or 8 bits, with a 128-byte row for each
// position. So a tap is an offset of whole rows, which wgmma's swizzle allows.
//
// A *tile* has groups of 8 consecutive columns. They follow one another directly, or if a strip is
// 8 columns wide they are its lines, and then no column is idle.
//
// A run shares all parameters and sums. So it is a whole instance of the kernel, unless the
// neighbours have some for each sample.
//
// Strides and planes disappear into *views*. Each is a regular part of the source, with the taps
// that read it. The target of a strided input gradient has *phases*, each with its own views.
#pragma once

#include "conv/dense/operands.h"
#include "conv/gather.h"
#include "device/dtype.h"

namespace jaxconv::conv::wgmma {

inline constexpr int kAxes = 3;
inline constexpr int kWarpgroup = 128;  // threads
inline constexpr int kRowBytes = 128;
inline constexpr int kBand = 64;  // target channels: the rows of a wgmma
inline constexpr int kGroupColumns = 8;
inline constexpr int kMostColumns = 256;                // of a wgmma
inline constexpr int kPieceBytes = 16;                  // of a row, that a thread moves
inline constexpr int kStepRows = 16;                    // that a warpgroup moves at once
inline constexpr int kStepBytes = 32;                   // of a row, that a wgmma multiplies
inline constexpr int kWeightBytes = kBand * kRowBytes;  // of a tap, for a band and a slice
inline constexpr int kWeightSlots = 4;                  // of each warpgroup
inline constexpr int kMostSlots = 6;
// What is converted is staged in batches, with so many 16-byte vectors for each thread.
inline constexpr int kStagedVectors = 8, kStagedBytes = kStagedVectors * kWarpgroup * 16;
inline constexpr int kLeastStagedBatches = 2, kMostStagedBatches = 4;
inline constexpr int kControlBytes = 1024;
inline constexpr int kScaledRows = 8;  // that one block packs, if it takes whole rows
// Of the kernels that pack the weights and add up parts.
inline constexpr int kPackThreads = 1024, kSumThreads = 256;
// A block that packs 16-bit weights takes so many target channels, and pairs of a tap and a slice.
inline constexpr int kPackedRows = 16, kPackedUnits = 16;
// Of the kernel that measures the samples for FP8: a block's threads, and the vectors of each.
inline constexpr int kMeasureThreads = 256, kMeasuredVectors = 8;
// The tensor cores add up at most so many FP8 products by themselves; see carry.cuh.
inline constexpr int kMostFp8Products = 1152;

// Stream position i of an axis lies at origin + i * step in a tensor.
struct Side {
  int steps[kAxes], extents[kAxes];
  int channels;  // of a group

  JAXCONV_INLINE constexpr int positions() const { return extents[0] * extents[1] * extents[2]; }
};

struct Phase {
  int origin[kAxes];  // in the target
  int first_view, views, first_tap, taps;
};

struct View {
  int origin[kAxes];  // in the source
  int first_tap, taps;
};

struct Tap {
  int phase, view;
  int offset;  // in rows
  int index;   // in the kernel. A phase that no tap reaches has one with -1, and zeros for weights.
};

// What scaling a kernel has found of kScaledRows target channels. FP8 needs only the exponents.
struct RowScales {
  int exponents[kScaledRows];  // each was multiplied by two to this power
  int bottom;                  // of their least nonzero weight, once scaled
  uint32_t lossy_slices;       // A bit for those, modulo 32, in which float16 does not hold one.
};

// Every field is as large as an int.
struct Layout {
  DType dtype, kernel_dtype;
  int stages;                      // of the epilogue
  int instances, samples, groups;  // The samples are those of a run.
  Side source, target;
  // Of the kernel, in elements: from one group, tap, source or target channel to the next.
  int group_pitch, tap_pitch, source_pitch, target_pitch, kernel_size;
  int phases, views, taps;

  // The stream, and its tiles.
  int planes, strips, lines, columns;
  int strip_columns;  // of those, the ones that are not idle
  int tile_groups, group_rows, halo_rows, tiles;

  int slice;  // source channels of a box
  int slots;  // in the ring of boxes
  int staged_batches;
  int bands;  // that a block works on at once
  int consumers;
  int parts;  // So many blocks share the sums of a tile, or of a split job.

  // Only for a kernel's gradient. A *job* is the part of it that a block holds in registers. Each
  // consumer has `atoms` pairs of a slice and a tap, in one band.
  int job_slices, job_taps, job_views, atoms;
  int joins_atoms;  // They are evenly spaced in a slot, so one wgmma takes them all.
  int whole_jobs;   // The jobs behind these are split.

  // Only for gathering.
  int is_fp8;
  int stretches;  // So many blocks share the packing of a row of float32 weights; see pack.cuh.
  int carries;    // whether a phase has more than kMostFp8Products

  int runs;  // of an instance
  int neighbours, partial_floats;
  int ahead;  // slots whose copies start before a prologue is applied in place to an earlier one

  // How the source is stored; see conv/gather.h. A join is of whole positions or of whole slices.
  int modes[kAxes], repeats[kAxes];
  int join_head, join_period;

  JAXCONV_INLINE constexpr int pixel_channels() const { return groups * source.channels; }
  JAXCONV_INLINE constexpr int head_channels() const {
    return join_period == pixel_channels() ? join_head : 0;
  }
  JAXCONV_INLINE constexpr int stored_positions() const {
    return source.positions() / (repeats[0] * repeats[1] * repeats[2]);
  }

  // float32 on float16 products.
  JAXCONV_INLINE constexpr bool is_scaled() const { return dtype == DType::kFloat32 && !is_fp8; }
  JAXCONV_INLINE constexpr bool converts() const { return is_scaled() || is_fp8; }
  JAXCONV_INLINE constexpr bool has_prologue() const { return neighbours & Neighbours::kPrologue; }
  JAXCONV_INLINE constexpr bool standardises() const {
    return neighbours & Neighbours::kKernelNorm;
  }
  JAXCONV_INLINE constexpr bool producer_copies() const { return !converts() && !has_prologue(); }
  JAXCONV_INLINE constexpr bool measures() const {
    return is_fp8 && !(neighbours & Neighbours::kLargest);
  }
  JAXCONV_INLINE constexpr int batch() const { return instances * runs * samples; }
  JAXCONV_INLINE constexpr int job_tiles() const { return runs * tiles; }
  JAXCONV_INLINE constexpr int operand_bytes() const { return is_fp8 ? 1 : 2; }
  JAXCONV_INLINE constexpr int row_channels() const { return kRowBytes / operand_bytes(); }
  JAXCONV_INLINE constexpr int step_depth() const { return kStepBytes / operand_bytes(); }
  JAXCONV_INLINE constexpr bool gathers() const { return !atoms; }
  JAXCONV_INLINE constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  JAXCONV_INLINE constexpr int slices() const { return ceil_div(source.channels, slice); }
  JAXCONV_INLINE constexpr int band_sets() const {
    return ceil_div(target.channels, bands * kBand);
  }

  JAXCONV_INLINE constexpr int tile_columns() const { return tile_groups * kGroupColumns; }
  JAXCONV_INLINE constexpr int tile_pitch() const { return tile_groups * group_rows; }
  JAXCONV_INLINE constexpr int source_rows() const {
    return tile_pitch() - group_rows + kGroupColumns + halo_rows;
  }
  JAXCONV_INLINE constexpr int source_boxes() const {
    return gathers() ? 1 : job_slices * job_views;
  }
  JAXCONV_INLINE constexpr int target_boxes() const { return gathers() ? 0 : bands; }
  JAXCONV_INLINE constexpr int source_box_bytes() const {
    return round_up(source_rows(), kStepRows) * kRowBytes;
  }
  JAXCONV_INLINE constexpr int target_box_bytes() const {
    return round_up(tile_columns(), kStepRows) * kRowBytes;
  }

  // Shared memory has the ring, any weights, any staging area, and then the barriers.
  JAXCONV_INLINE constexpr int slot_bytes() const {
    return source_boxes() * source_box_bytes() + target_boxes() * target_box_bytes();
  }
  JAXCONV_INLINE constexpr int weight_ring_bytes() const {
    return gathers() * consumers * kWeightSlots * kWeightBytes;
  }
  JAXCONV_INLINE constexpr int staging_start() const {
    return slots * slot_bytes() + weight_ring_bytes();
  }
  JAXCONV_INLINE constexpr int shared_bytes() const {
    return staging_start() + staged_batches * kStagedBytes + kControlBytes;
  }

  // Packed weights are [instance][group][band][phase][slice][tap] of kWeightBytes.
  JAXCONV_INLINE constexpr int all_bands() const {
    return instances * groups * band_sets() * bands;
  }
  JAXCONV_INLINE constexpr int row_scales() const {
    return gathers() && converts() ? all_bands() * (kBand / kScaledRows) : 0;
  }
  // Of a norm of the kernel, which TF32's products need again.
  JAXCONV_INLINE constexpr int kept_lines() const {
    return standardises() * is_scaled() * all_bands() * kBand;
  }
  JAXCONV_INLINE constexpr int64_t packed_bytes() const {
    return int64_t(all_bands()) * slices() * taps * kWeightBytes;
  }

  // Of a gathering pass in parts: the warps that one part of all tiles has. Each counts arrivals.
  JAXCONV_INLINE constexpr int sharing_warps() const {
    return gathers() && parts > 1 ? int(items() / parts) * bands * 4 : 0;
  }
  JAXCONV_INLINE constexpr int64_t shared_sums_bytes() const {
    return sharing_warps() * (int64_t(parts) * kBand / 4 * tile_columns() + 1) * sizeof(float);
  }
  // The rows' scales, and then their kept lines, their stretches' extremes, or with FP8 the
  // samples' largest magnitudes.
  JAXCONV_INLINE constexpr int64_t scales_bytes() const {
    return row_scales() * (sizeof(RowScales) + (stretches > 1) * stretches * kScaledRows * 8) +
           kept_lines() * 16 + is_fp8 * sizeof(uint32_t) * batch();
  }

  // Where an atom starts in a slot, by its number in a band. It is -1 if the job lacks it.
  JAXCONV_INLINE constexpr int atom_offset(const Tap* all_taps, int first_tap, int number) const {
    const int own_slice = number / job_taps, tap = first_tap + number % job_taps;
    if (own_slice >= job_slices || tap >= taps) return -1;
    return (own_slice * job_views + all_taps[tap].view - all_taps[first_tap].view) *
               source_box_bytes() +
           all_taps[tap].offset * kRowBytes;
  }

  JAXCONV_INLINE constexpr int product_columns() const {
    return gathers() ? tile_columns() : joins_atoms ? atoms * slice : slice;
  }
  JAXCONV_INLINE constexpr int slice_sets() const { return ceil_div(slices(), job_slices); }
  JAXCONV_INLINE constexpr int tap_sets() const { return ceil_div(taps, job_taps); }
  JAXCONV_INLINE constexpr int jobs() const {
    return instances * groups * band_sets() * slice_sets() * tap_sets();
  }
  JAXCONV_INLINE constexpr int split_jobs() const { return jobs() - whole_jobs; }
  // The float4s of a consumer's thread. Any sums of the target, for a bias's gradient, come last.
  JAXCONV_INLINE constexpr int lane_vectors() const {
    return atoms * slice / kGroupColumns + bool(stages);
  }
  JAXCONV_INLINE constexpr int job_vectors() const {
    return consumers * lane_vectors() * kWarpgroup;
  }
  // So many threads take turns at the parts of one of those.
  JAXCONV_INLINE constexpr int turns() const {
    return parts > 32 ? 8 : parts > 16 ? 4 : parts > 8 ? 2 : 1;
  }

  // Whether a weight's packing depends on all others of its target channel.
  JAXCONV_INLINE constexpr bool packs_whole_rows() const { return converts() || standardises(); }
  JAXCONV_INLINE constexpr int packing_bytes() const {
    return kControlBytes + standardises() * (kPackThreads + kScaledRows) * sizeof(PartialMoments);
  }
  // What one block packs. A *unit* is a tap and a slice.
  JAXCONV_INLINE constexpr int packed_rows() const {
    return packs_whole_rows() ? kScaledRows : kPackedRows;
  }
  JAXCONV_INLINE constexpr int packed_units() const {
    return packs_whole_rows() ? ceil_div(taps * slices(), stretches) : kPackedUnits;
  }
  JAXCONV_INLINE constexpr int64_t packing_blocks() const {
    return int64_t(all_bands()) * (kBand / packed_rows()) *
           ceil_div(taps * slices(), packed_units());
  }
  JAXCONV_INLINE constexpr int64_t sample_vectors() const {
    return int64_t(stored_positions()) * pixel_channels() * size_of(dtype) / 16;
  }
  JAXCONV_INLINE constexpr int sample_blocks() const {
    return int(ceil_div(sample_vectors(), kMeasureThreads * kMeasuredVectors));
  }
  JAXCONV_INLINE constexpr int64_t measuring_blocks() const {
    return int64_t(batch()) * sample_blocks();
  }
  JAXCONV_INLINE constexpr int64_t summing_blocks() const {
    return ceil_div(int64_t(split_jobs()) * job_vectors() * turns(), kSumThreads);
  }

  // Of sums for the neighbours: [run][tile][phase].
  JAXCONV_INLINE constexpr int64_t partial_rows() const {
    return int64_t(instances) * job_tiles() * phases;
  }

  // Blocks take turns at these, but each part of a gathered tile has a block to itself.
  JAXCONV_INLINE constexpr int64_t items() const {
    return gathers() ? partial_rows() * groups * band_sets() * parts
                     : whole_jobs + int64_t(split_jobs()) * parts;
  }
};

struct Launch : Operands {
  void* workspace;  // any packed weights, and then the parts' sums
  RowScales* scales;
};

}  // namespace jaxconv::conv::wgmma
