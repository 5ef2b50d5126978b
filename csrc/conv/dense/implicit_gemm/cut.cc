// Sizes a layout's tile and boxes, and lays threads over them.
#include "conv/dense/implicit_gemm/cut.h"

#include <numeric>

namespace jaxconv::conv::implicit_gemm {
namespace {

constexpr int kBankChunks = 8, kBankBytes = kBankChunks * kChunkBytes;
constexpr int kMostBoxBytes = 1 << 18;
// Memory serves this many bytes at a time, so a line of a box wastes about as many.
constexpr int kBurstBytes = 64;
// What loading an element costs, next to a row's products with one.
constexpr double kProductsPerElement = 250;

// The positions of a box's side, or the cells of its last.
int side_size(const Layout& l, bool is_source, int i, int64_t rows) {
  const ProductAxis& w = l.axes[i];
  const int step = l.source.sides[i].step;
  const int64_t size = !is_source ? rows * (i == kLast ? 1 : w.phases)
                       : i < kLast
                           ? (rows - 1) * step + (w.offsets - 1) * w.spacing + 1
                           : rows + int64_t(l.line_depth() - 1) / l.source.slice * w.spacing / step;
  return int(lesser(size, kMostBoxBytes));
}

// A cell has an odd number of chunks, so 8 rows in a line fill the banks. If `is_padded`, the
// pitches make the rows of the next line, plane and sample continue that pattern.
bool lay_out(const Layout& l, Box& box, bool is_padded) {
  int64_t pitch = (ceil_div(box.cell_elements(), l.chunk_elements()) | 1) * kChunkBytes;
  int64_t rows_bytes = pitch;
  auto next_pitch = [&](int inner, int step) {
    pitch = lesser(pitch * box.sizes[inner], kMostBoxBytes), rows_bytes *= l.axes[inner].rows;
    for (int padding = 0; is_padded && padding < kBankBytes; padding += kChunkBytes) {
      if (rows_bytes % kBankBytes && ((pitch + padding) * step - rows_bytes) % kBankBytes == 0)
        return int(pitch += padding);
    }
    return int(pitch);
  };
  box.sides[kLast].pitch = int(pitch);
  for (int i = kLast - 1; i >= 0; --i) box.sides[i].pitch = next_pitch(i + 1, box.sides[i].step);
  box.sample_pitch = next_pitch(0, 1);
  // And one position's groups, as a copy writes them.
  const int position_bytes = round_up(box.slice * l.element_bytes(), kChunkBytes);
  pitch *= box.sizes[kSamples];
  while (l.block_groups > 1 && (pitch - position_bytes) % kBankBytes) pitch += kChunkBytes;
  box.group_pitch = int(pitch), box.bytes = int(pitch * l.block_groups);
  return pitch * l.block_groups < kMostBoxBytes;
}

// Whether each of a line's aligned 32-bit words can move as one. A tile writes only whole ones.
bool moves_pairs(const Layout& l, const Box& box, bool is_fetched) {
  const Side& side = box.sides[kLast];
  const ProductAxis& axis = l.axes[kLast];
  const bool is_plain = side.scale * side.repeats == 1 && side.mode == kZeros && !l.join_head;
  const bool tiles_agree =
      axis.tiles == 1 || (axis.rows * side.step % 2 == 0 && (is_fetched || side.lead % 2 == 0));
  return l.is_planar && l.element_bytes() == 2 && !l.neighbours && side.extent % 2 == 0 &&
         is_plain && tiles_agree;
}

void choose_accesses(const Layout& l, Box& box, bool is_fetched) {
  // No access may reach from one part of a join into the other.
  const int widest = std::gcd(l.chunk_elements(), &box == &l.source ? l.join_head : 0);
  const int channels = l.block_groups * box.slice;
  const int within_group = std::gcd(std::gcd(box.slice, box.group_channels), widest);
  const int across_groups = std::gcd(std::gcd(channels, l.groups * box.group_channels), widest);
  // A piece of 4 bytes or more can be copied without passing through registers.
  const bool copies = is_fetched && within_group * l.element_bytes() >= 4;
  box.vector = box.slice == box.group_channels && !copies ? across_groups : within_group;
  box.piece = std::gcd(box.slice, copies ? box.vector : widest);
  if (l.is_planar)
    box.vector = 1, box.piece = std::gcd(box.slice, widest);
  else
    box.piece = lesser(box.piece, box.vector);
  box.strand = greater(box.vector, box.piece);
  box.in_pairs = moves_pairs(l, box, is_fetched);
  box.starts_odd = box.in_pairs && box.sides[kLast].lead % 2;
  box.sizes[kStrands] = channels / box.strand, box.sizes[kPositions] = box.sides[kLast].step;
}

void spread_threads(const Layout& l, Box& box) {
  const int last[] = {kStrands, kPositions, 2, 1, 0, kSamples};
  const int first[] = {kPositions, 2, 1, 0, kStrands, kSamples};
  const int* order = l.is_planar ? first : last;
  Box trial = box;
  double least = INFINITY;
  // `together` threads have neighbouring addresses so far.
  auto search = [&](auto& self, int rank, int room, double trips, int together, bool is_whole) {
    if (rank == kDimensions) {
      const double bytes = together * box.access_elements() * l.element_bytes();
      const double cost = trips * (1 + kBurstBytes / bytes);
      if (cost < least) least = cost, box = trial;
      return;
    }
    const int size = box.shares(order[rank]);
    int& threads = trial.threads[order[rank]];
    const bool is_kept = order[rank] == kStrands && l.keeps_channels(&box == &l.source);
    for (int most = lesser(room, size); most > 0; most = is_kept ? 0 : threads - 1) {
      const int count = ceil_div(size, most);
      threads = is_kept && l.normalises(&box == &l.source) ? power_of_two_from(size)
                                                           : ceil_div(size, count);
      self(self, rank + 1, room / threads, trips * count, is_whole ? together * threads : together,
           is_whole && count == 1 && order[rank] != kLast);
    }
  };
  search(search, 0, l.threads(), 1, 1, true);
}

// The tile of up to `room` of `all` for which the count of tiles times `cost(tile)` is least.
template <class Cost>
Sizes best_tile(const Sizes& all, int room, Cost&& cost) {
  Sizes sizes, best{};
  double least = INFINITY;
  auto search = [&](auto& self, int axis, int room, double tiles) -> void {
    if (axis < 0) {
      if (const double total = tiles * cost(sizes); total < least) least = total, best = sizes;
      return;
    }
    const bool is_last = std::all_of(&all[0], &all[axis], [](int size) { return size == 1; });
    for (int most = lesser(room, all[axis]); most > 0; most = is_last ? 0 : sizes[axis] - 1) {
      const int count = ceil_div(all[axis], most);
      sizes[axis] = ceil_div(all[axis], count);
      self(self, axis - 1, room / sizes[axis], tiles * count);
    }
  };
  search(search, 3, room, 1);
  return best;
}

}  // namespace

Sizes all_rows(const Pass& pass, const Layout& l) {
  Sizes rows{int(pass.samples_per_run()) * l.maps()};
  for (int i = 0; i < kAxes; ++i) {
    const Side& side = l.target.sides[i];
    rows[1 + i] = ceil_div(side.extent + side.lead, side.step * side.scale);
  }
  return rows;
}

double contiguous_bytes(const Layout& l, const Box& box, const int (&sizes)[kDimensions]) {
  const int channels = l.is_planar ? 1 : l.groups * box.group_channels;
  double bytes = lesser(l.block_groups * box.slice, channels) * l.element_bytes();
  bool is_whole = l.block_groups * box.slice >= channels;
  for (int i = kLast; i >= 0 && is_whole && box.sides[i].scale == 1; --i) {
    const double positions = double(sizes[i]) * (i == kLast ? box.sides[i].step : 1);
    bytes *= lesser(positions, box.sides[i].extent), is_whole = positions >= box.sides[i].extent;
  }
  return bytes;
}

Sizes tile_for(const Pass& pass, const Layout& l, int rows) {
  return best_tile(all_rows(pass, l), rows, [&](const Sizes& tile) {
    double cost = double(rows) * l.depth() * l.columns() / kProductsPerElement;
    for (const Box* box : {&l.source, &l.target}) {
      int sizes[kDimensions];
      double elements = tile[0] * box->cell_elements();
      for (int i = 0; i < kAxes; ++i)
        elements *= sizes[i] = side_size(l, box == &l.source, i, tile[1 + i]);
      cost += elements * (1 + kBurstBytes / contiguous_bytes(l, *box, sizes));
    }
    return cost;
  });
}

bool set_tile(const Pass& pass, Layout& l, const Sizes& tile) {
  const Sizes all = all_rows(pass, l);
  const bool gathers = pass.writes != Writes::kKernel;
  for (int i = 0; i < kAxes; ++i) {
    l.axes[i].rows = tile[1 + i], l.axes[i].tiles = ceil_div(all[1 + i], tile[1 + i]);
    l.source.sizes[i] = side_size(l, true, i, tile[1 + i]);
    l.target.sizes[i] = side_size(l, false, i, tile[1 + i]);
  }
  l.source.sizes[kSamples] = l.target.sizes[kSamples] = tile[0];
  choose_accesses(l, l.source, true), choose_accesses(l, l.target, !gathers);
  return lay_out(l, l.source, true) && lay_out(l, l.target, false);
}

void spread_threads(Layout& l) { spread_threads(l, l.source), spread_threads(l, l.target); }

}  // namespace jaxconv::conv::implicit_gemm
