// Lists the ways in which the implicit-GEMM kernels can run a pass.
#include <climits>
#include <map>
#include <numeric>

#include "conv/dense/implicit_gemm/cut.h"

namespace jaxconv::conv::implicit_gemm {
namespace {

constexpr int kMostWarps = 16, kWarpLanes = 32;
constexpr int kRegisters = 65536, kMostThreads = 1536, kMostBlocks = 16;
// More groups to a block gain nothing once a position's channels are this long.
constexpr int kLongBytes = 128;
constexpr int kLeastSplitSteps = 8;
constexpr double kSlowestKept = 2;

// What tells one candidate from another.
using Choices = std::array<int, 10>;

class Search {
 public:
  Search(const Pass& pass, const cuda::Device& device, int64_t workspace_bytes)
      : pass_(pass),
        device_(device),
        workspace_bytes_(workspace_bytes),
        gathers_(pass.writes != Writes::kKernel) {
    // Under a huge stride, not even one matrix's rows fit.
    for (int most_rows : {INT_MAX, 4, 1}) {
      if (!all_.empty()) break;
      most_rows_ = most_rows;
      for (const Product& product : products_for(pass))
        try_groups(layout_of(pass, product_ = product));
    }
  }

  std::vector<Rated<Cut>> best(int limit, int distance) {
    std::vector<int> order(all_.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return all_[a].cycles < all_[b].cycles; });
    std::vector<Choices> taken;
    std::vector<Rated<Cut>> cuts;
    for (int i : order) {
      if (int(cuts.size()) == limit) break;
      auto [cut, cycles, choices] = all_[i];
      auto is_near = [&choices = choices, distance](const Choices& other) {
        return std::inner_product(other.begin(), other.end(), choices.begin(), 0, std::plus(),
                                  std::not_equal_to()) < distance;
      };
      if (std::any_of(taken.begin(), taken.end(), is_near)) continue;
      taken.push_back(choices);
      spread_threads(cut.layout);
      cuts.push_back({cut, cycles, name_of(cut)});
    }
    return cuts;
  }

 private:
  struct Candidate {
    Cut cut;
    double cycles;
    Choices choices;
  };

  static std::string name_of(const Cut& cut) {
    const Layout& l = cut.layout;
    const ProductAxis* w = l.axes;
    return concat("implicit-gemm tile=", l.source.sizes[kSamples], "x", w[0].rows, "x", w[1].rows,
                  "x", w[2].rows, " phases=", w[0].phases, "x", w[1].phases, "x", w[2].phases,
                  " maps=", l.maps(), " slices=", l.source.slice, "x", l.target.slice,
                  " warps=", l.splits, "x", l.block_groups, "x", l.bands, "x", l.stacks,
                  " matrices=", l.matrix_rows, "x", l.matrix_columns, " buffers=", l.buffers,
                  " blocks=", l.blocks, " parts=", cut.parts);
  }

  void try_groups(Layout l) {
    const int narrower = lesser(l.source.slice, l.target.slice) * l.element_bytes();
    for (int groups = 1; groups <= lesser(l.groups, kMostWarps); ++groups) {
      if (l.groups % groups && (groups & (groups - 1))) continue;
      l.block_groups = groups, tiles_.clear();
      try_bands(l);
      if (groups * narrower >= kLongBytes || l.source.slices() * l.target.slices() > 1) break;
    }
  }

  void try_bands(Layout l) {
    const int matrices = ceil_div(l.columns(), kMatrixColumns);
    for (int most : {1, 2, 3, 4, 8, 16}) {
      const int each = ceil_div(matrices, most);
      if (each > kMostColumnMatrices || each == l.matrix_columns) continue;
      if (most > 1 && each == 1) break;
      l.matrix_columns = each, l.bands = ceil_div(matrices, each);
      gathers_ ? try_gathers(l) : try_correlations(l);
    }
  }

  bool set_rows(Layout& l, int rows) {
    const auto [tile, is_new] = tiles_.try_emplace(rows);
    if (is_new) tile->second = tile_for(pass_, l, lesser(rows, most_rows_));
    return set_tile(pass_, l, tile->second);
  }

  void try_gathers(Layout l) {
    for (int stacks : {1, 2, 4, 8}) {
      for (int rows : {1, 2, 4, 8}) {
        l.stacks = stacks, l.matrix_rows = rows, l.splits = 1;
        if (l.warps() > kMostWarps || !set_rows(l, stacks * l.warp_rows())) break;
        if (stacks * rows > 1 && 2 * l.rows() <= stacks * l.warp_rows()) break;
        do {
          for (l.buffers = 1; l.buffers <= lesser(l.source.slices(), 2); ++l.buffers) add(l);
          l.splits *= 2;
        } while (l.warps() <= kMostWarps && l.split_steps() >= kLeastSplitSteps);
      }
    }
  }

  void try_correlations(Layout l) {
    constexpr int kMostRowMatrices = 12;
    const int matrices = ceil_div(l.depth(), kMatrixRows);
    for (int rows = 16; rows <= 1024 && set_rows(l, rows); rows *= 2) {
      if (rows > 16 && 2 * l.rows() <= rows) break;
      for (int stacks : {1, 2, 3, 4, 6, 8, 12, 16}) {
        for (int most : {kMostRowMatrices, 8, 4}) {
          const int pieces = ceil_div(matrices, stacks * most);
          const int overlaps = (pieces > 1) * ceil_div(pieces * l.overlap(), kMatrixRows);
          l.stacks = stacks, l.matrix_rows = ceil_div(matrices + overlaps, stacks * pieces);
          const bool is_repeat = most > 4 && ceil_div(matrices, stacks * pieces) <= most - 4;
          if (is_repeat || (stacks - 1) * l.matrix_rows >= matrices || l.piece_step() <= 0)
            continue;
          for (l.splits = 1; l.warps() <= kMostWarps && l.splits <= l.row_steps(); l.splits *= 2) {
            for (l.buffers = 1; l.buffers <= 2; ++l.buffers) add(l);
          }
        }
      }
    }
  }

  void add(const Layout& layout) {
    Cut cut{layout, gathers_};
    Layout& l = cut.layout;
    for (const Box* box : {&l.source, &l.target}) {
      if (l.keeps_channels(box == &l.source) && box->sizes[kStrands] > l.threads()) return;
      if (l.normalises(box == &l.source) &&
          (box->slices() > 1 || box->sizes[kStrands] > kWarpLanes))
        return;
    }
    const int registers = registers_of(cut);
    l.blocks =
        std::min({kRegisters / (l.threads() * registers), kMostThreads / l.threads(), kMostBlocks});
    while (l.blocks && device_.shared_bytes_per_block(l.blocks) < cut.shared_bytes()) --l.blocks;
    if (!l.blocks || registers > 255) return;

    cut.sample_tiles = ceil_div(all_rows(pass_, l)[0], l.source.sizes[kSamples]);
    const int64_t tiles = pass_.runs_per_instance() * cut.sample_tiles * l.tiles();
    cut.blocks = pass_.instances * l.group_sets() * l.target.slices();
    if (gathers_) {
      cut.parts = 1, cut.blocks *= tiles * l.turns();
      cut.workspace_bytes =
          pass_.instances * l.matrices_per_instance() * kMatrixBytes + cut.partial_bytes();
    } else {
      cut.blocks *= l.source.slices() * l.pieces();
      const int64_t row_bytes = pass_.instances * l.kernel_size() * sizeof(float);
      const int64_t parts =
          lesser(l.blocks * device_.multiprocessors / cut.blocks, workspace_bytes_ / row_bytes);
      cut.parts = int(ceil_div(tiles, ceil_div(tiles, greater(parts, 1))));
      cut.blocks *= cut.parts, cut.workspace_bytes = cut.parts > 1 ? cut.parts * row_bytes : 0;
      if (l.buffers > 1 && cut.parts == tiles) return;
    }
    if (cut.workspace_bytes > workspace_bytes_ || cut.blocks > INT32_MAX) return;
    const double cycles = cycles_of(pass_, cut, device_);
    if (cycles > kSlowestKept * least_) return;
    least_ = lesser(least_, cycles);
    const Product& p = product_;
    all_.push_back(
        {cut,
         cycles,
         {p.fold, p.mapped_axes + 4 * p.takes_turns, p.source_slice, p.target_slice, l.block_groups,
          l.matrix_rows, l.matrix_columns, l.warps(), l.rows(), l.buffers}});
  }

  const Pass& pass_;
  const cuda::Device& device_;
  const int64_t workspace_bytes_;
  const bool gathers_;
  int most_rows_;
  Product product_;
  std::map<int, Sizes> tiles_;  // of that product, by rows
  std::vector<Candidate> all_;
  double least_ = INFINITY;
};

}  // namespace

std::vector<Rated<Cut>> cuts_for(const Pass& pass, const cuda::Device& device,
                                 int64_t workspace_bytes, int limit, int distance) {
  return Search(pass, device, workspace_bytes).best(limit, distance);
}

}  // namespace jaxconv::conv::implicit_gemm
