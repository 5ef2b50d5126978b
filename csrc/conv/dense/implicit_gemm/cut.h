// Cuts a pass up for the implicit-GEMM kernels. Host code: it needs no device.
#pragma once

#include "conv/dense/cuts.h"
#include "conv/dense/implicit_gemm/layout.h"
#include "conv/engine.h"
#include "device/cuda/device.h"

namespace jaxconv::conv::implicit_gemm {

inline constexpr int kMostColumnMatrices = 8;  // of a warp

// Samples, and three axes of positions.
using Sizes = std::array<int, 4>;

// How a pass becomes a matrix product.
struct Product {
  int fold;          // of the last axis
  int mapped_axes;   // the first so many take a dilation as interleaved maps
  bool takes_turns;  // at the phases of the outer axes
  int source_slice, target_slice;
};

std::vector<Product> products_for(const Pass& pass);

// A layout with one row to a tile, and no warps yet.
Layout layout_of(const Pass& pass, const Product& product);

// The samples of a run, and the rows along each axis.
Sizes all_rows(const Pass& pass, const Layout& layout);

// The tile of up to `rows` that wastes least on halos, on short lines, and on overhanging the
// tensor.
Sizes tile_for(const Pass& pass, const Layout& layout, int rows);

// The bytes of a box with those sides that follow one another in the tensor.
double contiguous_bytes(const Layout& layout, const Box& box, const int (&sizes)[kDimensions]);

// Sizes the boxes for that tile and the layout's `block_groups`. False if no GPU would hold them.
bool set_tile(const Pass& pass, Layout& layout, const Sizes& tile);

// Lays the threads over both boxes.
void spread_threads(Layout& layout);

struct Cut {
  Layout layout;
  bool gathers;
  int sample_tiles;  // of a run
  int parts;         // of an instance
  int64_t blocks;
  int64_t workspace_bytes;  // Any sums for the neighbours come last.

  int64_t partial_rows() const { return blocks / (layout.group_sets() * layout.target.slices()); }
  int64_t partial_bytes() const {
    return partial_rows() * layout.groups * layout.target.group_channels * layout.partial_floats *
           sizeof(float);
  }

  int shared_bytes() const {
    return layout.table_start(gathers) + layout.table_entries(gathers) * sizeof(int);
  }
};

// Estimates: for each thread, and for the whole pass.
int registers_of(const Cut& cut);
double cycles_of(const Pass& pass, const Cut& cut, const cuda::Device& device);

// Up to `limit` ways to run the pass within the workspace, the most promising first. Each differs
// from those before it in `distance` or more of its choices.
std::vector<Rated<Cut>> cuts_for(const Pass& pass, const cuda::Device& device,
                                 int64_t workspace_bytes, int limit, int distance);

// Whether some cut fits every GPU's shared memory. It is quick.
bool window_fits(const Pass& pass);

// Of the packed weights, for a cut that fits every GPU.
int64_t least_packed_bytes(const Pass& pass);

bool absorbs(const Pass& pass);

jit::Source source_of(const Pass& pass, const Cut& cut);

// It starts to compile the kernel.
Plan plan_of(const Pass& pass, const Rated<Cut>& cut);

}  // namespace jaxconv::conv::implicit_gemm
