// All that an implicit-GEMM kernel is compiled for. Host and device code.
//
// A pass is a matrix product. A *row* is a few neighbouring target positions, its *phases*. The
// *columns* are those phases times a group's channels. The *depth* is all source elements that a
// row's windows cover. Phases come from the stride of an input's gradient, and from *folding* the
// last axis, which fills the tensor cores when channels are few. Where a window misses an element,
// the weight is zero.
//
// A block holds a *tile* of rows, for some groups, as a *box* of each tensor in shared memory:
// [group][sample][plane][line][cell][position][channel]. A *cell* has the positions that one row
// moves on by. So every element of the depth is a fixed offset from a row's first cell, whatever
// the rank, stride and dilation.
//
// A box's samples lie in one *run*, which shares all parameters and sums. That is a whole instance
// of the kernel, unless the neighbours have some for each sample.
#pragma once

#include "conv/dense/operands.h"
#include "conv/gather.h"
#include "device/divisor.h"

namespace jaxconv::conv::implicit_gemm {

inline constexpr int kAxes = 3, kLast = kAxes - 1;
inline constexpr int kChunkBytes = 16;                      // what a lane names for ldmatrix
inline constexpr int kMatrixRows = 16, kMatrixColumns = 8;  // of the sums of one instruction
inline constexpr int kMatrixBytes = 256;                    // of the weights of one

// One axis of the product.
struct ProductAxis {
  int rows, tiles;  // a tile's rows
  // A dilation leaves so many interleaved maps, which then count as samples.
  int maps;
  int phases, turns;     // a tile has all phases, or each in a turn of its own
  int offsets, spacing;  // the source's positions that a row reads
  // tap * dilation, in terms of an offset and a phase
  int origin, per_offset, per_phase, dilation, kernel;

  // Negative if none connects them.
  JAXCONV_INLINE constexpr int tap(int offset, int phase) const {
    const int scaled = origin + offset * per_offset + phase * per_phase;
    const bool connects = unsigned(scaled) < unsigned(kernel * dilation) && scaled % dilation == 0;
    return connects ? scaled / dilation : -1;
  }
};

// One axis of a box. Position i of the first tile is at i * scale - lead in the tensor.
struct Side {
  int extent, lead, scale;
  int step;   // positions from one row to the next
  int pitch;  // bytes from one position to the next; on the last axis, from cell to cell
  int mode, repeats = 1;  // as conv/gather.h has them

  JAXCONV_INLINE constexpr int stored() const { return extent / repeats; }
};

// What threads share out when they move a box: its three sides (the last in cells), and these.
enum Dimension { kPositions = kAxes, kStrands, kSamples, kDimensions };

struct Box {
  Side sides[kAxes];
  int group_channels, slice;  // a group's channels in the tensor, and in the box
  int sample_pitch, group_pitch, bytes;
  // A thread moves a *strand* of one position's channels, in `vector`s of global memory and
  // `piece`s of shared memory. With channels first, a vector may be of two positions. The thread
  // then moves the strands of such a *pair* together, and the box may start at its second.
  int strand, vector, piece;
  int in_pairs, starts_odd;
  int sizes[kDimensions], threads[kDimensions];

  JAXCONV_INLINE constexpr int cell_elements() const { return sides[kLast].step * slice; }
  JAXCONV_INLINE constexpr int slices() const { return ceil_div(group_channels, slice); }
  JAXCONV_INLINE constexpr int access_elements() const { return vector << in_pairs; }
  JAXCONV_INLINE constexpr int line_positions() const { return sizes[kLast] * sizes[kPositions]; }
  // What threads share out along a dimension. Pairs take the place of cells and their positions.
  JAXCONV_INLINE constexpr int shares(int i) const {
    if (!in_pairs || (i != kLast && i != kPositions)) return sizes[i];
    return i == kLast ? ceil_div(starts_odd + line_positions(), 2) : 1;
  }
  JAXCONV_INLINE constexpr int trips(int i) const { return ceil_div(shares(i), threads[i]); }
  JAXCONV_INLINE constexpr int strands_per_thread() const {
    int strands = 1;
    for (int i = 0; i < kDimensions; ++i) strands *= trips(i);
    return strands;
  }
};

// Every field is as large as an int.
struct Layout {
  DType dtype, kernel_dtype;
  int is_exact;    // float32 is not rounded to TF32
  int is_planar;   // channels come first
  int transposed;  // the kernel's output channels are the source's
  int stages;      // of the epilogue
  int groups, first_tap, out_pitch, tap_pitch, in_pitch;  // of the kernel
  ProductAxis axes[kAxes];
  Box source, target;

  // A block's warps are [split][group][band][stack]. Each has `matrix_rows` x `matrix_columns` of
  // the sums. Bands share out the columns, stacks the sums' other side, and splits what is summed
  // over.
  int splits, block_groups, bands, stacks, matrix_rows, matrix_columns;
  int buffers, blocks;  // blocks on a multiprocessor

  int neighbours, partial_floats;
  int join_head, join_period;  // of the source; see conv/gather.h

  JAXCONV_INLINE constexpr bool has_prologue() const { return neighbours & Neighbours::kPrologue; }
  // Whether each thread must keep to its channels of a box, for their parameters or their sums.
  JAXCONV_INLINE constexpr bool keeps_channels(bool of_source) const {
    return of_source ? has_prologue() : neighbours & (Neighbours::kMoments | Neighbours::kGradient);
  }

  // If so, a warp's neighbouring lanes have all of a position's strands, and a power of two of
  // them.
  JAXCONV_INLINE constexpr bool normalises(bool of_source) const {
    return neighbours & Neighbours::kNormalises && of_source == has_prologue();
  }

  JAXCONV_INLINE constexpr int element_bytes() const { return size_of(dtype); }
  JAXCONV_INLINE constexpr int chunk_elements() const { return kChunkBytes / element_bytes(); }
  JAXCONV_INLINE constexpr int warps() const { return splits * block_groups * bands * stacks; }
  JAXCONV_INLINE constexpr int threads() const { return 32 * warps(); }
  JAXCONV_INLINE constexpr int group_sets() const { return ceil_div(groups, block_groups); }
  JAXCONV_INLINE constexpr int maps() const { return axes[0].maps * axes[1].maps * axes[2].maps; }
  JAXCONV_INLINE constexpr int turns() const { return axes[0].turns * axes[1].turns; }
  JAXCONV_INLINE constexpr int tiles() const {
    return axes[0].tiles * axes[1].tiles * axes[2].tiles;
  }
  JAXCONV_INLINE constexpr int kernel_size() const {
    return groups * source.group_channels * target.group_channels * axes[0].kernel *
           axes[1].kernel * axes[2].kernel;
  }

  // The sizes of one block's product for one group. Columns are stored in pairs.
  JAXCONV_INLINE constexpr int rows() const {
    return source.sizes[kSamples] * axes[0].rows * axes[1].rows * axes[2].rows;
  }
  JAXCONV_INLINE constexpr int line_columns() const { return round_up(target.cell_elements(), 2); }
  JAXCONV_INLINE constexpr int columns() const {
    return axes[0].phases * axes[1].phases * line_columns();
  }
  JAXCONV_INLINE constexpr int line_depth() const {
    return round_up(axes[kLast].offsets * source.slice, chunk_elements());
  }
  JAXCONV_INLINE constexpr int depth() const {
    return axes[0].offsets * axes[1].offsets * line_depth();
  }
  // An instruction takes two chunks of what it sums over.
  JAXCONV_INLINE constexpr int step_elements() const { return 2 * chunk_elements(); }
  JAXCONV_INLINE constexpr int warp_rows() const { return matrix_rows * kMatrixRows; }
  JAXCONV_INLINE constexpr int warp_columns() const { return matrix_columns * kMatrixColumns; }

  // Where a row starts in a box. Rows past the tile's get the last.
  JAXCONV_INLINE constexpr int row_offset(const Box& box, unsigned row) const {
    row = lesser(row, rows() - 1u);
    int offset = row % axes[kLast].rows * box.sides[kLast].pitch;
    row /= axes[kLast].rows;
    for (int i = kLast - 1; i >= 0; row /= axes[i--].rows)
      offset += row % axes[i].rows * box.sides[i].step * box.sides[i].pitch;
    return offset + row * box.sample_pitch;
  }

  // An element of the depth, as offsets, or a column, as phases.
  struct Place {
    unsigned at[kAxes], channel;
  };

  JAXCONV_INLINE constexpr Place place_of_depth(unsigned element) const {
    const unsigned line = element / line_depth(), rest = element % line_depth();
    return {{line / axes[1].offsets, line % axes[1].offsets, rest / source.slice},
            rest % source.slice};
  }
  JAXCONV_INLINE constexpr Place place_of_column(unsigned column) const {
    const unsigned line = column / line_columns(), rest = column % line_columns();
    return {{line / axes[1].phases, line % axes[1].phases, rest / target.slice},
            rest % target.slice};
  }

  // From a row's start. Elements past the depth get those of its last chunk.
  JAXCONV_INLINE constexpr int depth_offset(unsigned element) const {
    if (element >= unsigned(depth())) element = depth() - chunk_elements();
    const Place p = place_of_depth(element);
    const unsigned flat = p.at[kLast] * axes[kLast].spacing * source.slice + p.channel;
    return p.at[0] * axes[0].spacing * source.sides[0].pitch +
           p.at[1] * axes[1].spacing * source.sides[1].pitch +
           flat / source.cell_elements() * source.sides[kLast].pitch +
           flat % source.cell_elements() * element_bytes();
  }

  // The tap between them, or a negative number.
  JAXCONV_INLINE constexpr int tap(const Place& offsets, const Place& phases) const {
    int index = 0, any = 0;
    for (int i = 0; i < kAxes; ++i) {
      const int own = axes[i].tap(offsets.at[i], phases.at[i]);
      index = index * axes[i].kernel + own, any |= own;
    }
    return any < 0 ? -1 : index;
  }

  // What only the gather kernel needs. Its packed weights are
  // [instance][group][target slice][turn][band][source slice][step][column] of matrices.
  JAXCONV_INLINE constexpr int split_steps() const {
    return ceil_div(depth(), splits * step_elements());
  }
  JAXCONV_INLINE constexpr int depth_steps() const { return splits * split_steps(); }
  JAXCONV_INLINE constexpr int64_t matrices_per_band() const {
    return int64_t(source.slices()) * depth_steps() * matrix_columns;
  }
  JAXCONV_INLINE constexpr int64_t matrices_per_instance() const {
    return matrices_per_band() * bands * turns() * target.slices() * groups;
  }
  // Steps whose weights are on their way.
  JAXCONV_INLINE constexpr int steps_ahead() const {
    constexpr int kProductsAhead = 32, kMostMatrices = 16;
    const int wanted = lesser(kProductsAhead / matrix_rows, kMostMatrices) / matrix_columns;
    return lesser(greater(lesser(wanted, 8), 2), split_steps());
  }

  // What only the correlate kernel needs. A block has a *piece* of the depth, and its sums leave
  // through shared memory as [split][group][piece][column].
  JAXCONV_INLINE constexpr int row_steps() const { return ceil_div(rows(), step_elements()); }
  JAXCONV_INLINE constexpr int piece_depth() const { return stacks * warp_rows(); }
  // From one phase's sum for a weight to the next's. Pieces overlap, so that one has them all.
  JAXCONV_INLINE constexpr int phase_elements() const {
    return -axes[kLast].per_phase / axes[kLast].per_offset * source.slice;
  }
  JAXCONV_INLINE constexpr int overlap() const {
    return round_up((axes[kLast].phases - 1) * phase_elements(), chunk_elements());
  }
  JAXCONV_INLINE constexpr int piece_step() const {
    return depth() <= piece_depth() ? depth() : piece_depth() - overlap();
  }
  JAXCONV_INLINE constexpr int pieces() const { return ceil_div(depth(), piece_step()); }
  JAXCONV_INLINE constexpr int exit_pitch() const {
    return (bands * matrix_columns | 1) * kMatrixColumns;
  }

  // Shared memory has the buffers, whose place the results take in the end, and then a table.
  JAXCONV_INLINE constexpr int buffer_bytes(bool gathers) const {
    return source.bytes + !gathers * target.bytes;
  }
  JAXCONV_INLINE constexpr int table_start(bool gathers) const {
    const int sums = gathers ? (warps() - warps() / splits) * warp_rows() * warp_columns()
                             : splits * block_groups * piece_depth() * exit_pitch();
    const int floats = greater(sums, threads() * target.strand * partial_floats);
    return greater(greater(buffers * buffer_bytes(gathers), target.bytes), 4 * floats);
  }
  JAXCONV_INLINE constexpr int table_entries(bool gathers) const {
    return gathers ? 2 * depth_steps() : greater(row_steps() * step_elements(), piece_depth());
  }
};

// If an instance has several parts, the kernel's gradient is a float32 row for each.
struct Launch : Operands {
  void* weights;
  int instances;
  Divisor runs, parts;  // of an instance
  int samples;          // of a run
  Divisor sample_tiles;
};

}  // namespace jaxconv::conv::implicit_gemm
