#include "conv/dense/tailored/cut.h"

#include <numeric>

namespace jaxconv::conv::tailored {
namespace {

constexpr int kBankChunks = 8, kBankBytes = kBankChunks * kChunkBytes;
constexpr int kMostBoxBytes = 1 << 18;
// Memory serves this many bytes at a time, so a line of a box wastes about as many.
constexpr int kBurstBytes = 64;
// What loading an element costs, next to a row's products with one.
constexpr double kProductsPerElement = 250;

// The first and the last tap that ever meet the input. On a small map, the rest see only padding.
std::pair<int64_t, int64_t> live_taps(const Axis& a) {
  const int64_t first = -floor_div(a.source(a.output - 1, 0), a.dilation);
  const int64_t last = lesser((a.input - 1 + a.pad_low) / a.dilation, a.kernel - 1);
  return {lesser(greater(first, 0), last), last};
}

// `may_skip` says that the positions between taps may be left out of the depth.
void set_axis(Layout& l, int i, const Axis& a, int fold, bool is_mapped, bool may_skip) {
  const auto [first, last] = live_taps(a);
  const int stride = int(a.stride), padding = int(a.pad_low);
  const int maps = is_mapped && stride == 1 && first < last ? int(a.dilation) : 1;
  const int dilation = int(a.dilation) / maps;  // within a map
  Walk& w = l.walks[i] = {1, 1, maps};
  Side &source = l.source.sides[i], &target = l.target.sides[i];
  w.turns = 1, w.dilation = int(a.dilation), w.kernel = int(a.kernel);
  int reach;
  if (l.transposed) {
    // The target is shifted so that all phases of a row start at the same offset.
    const int back = int(last * dilation / stride), shift = padding % stride;
    source = {int(a.output), back * maps - padding / stride, maps, fold};
    target = {int(a.input), shift, maps, w.phases = fold * stride};
    w.spacing = may_skip && w.phases == 1 ? dilation : 1;
    reach = greater(back + floor_div(w.phases - 1 - int(first) * dilation, stride), 0);
    w.origin = back * maps * stride;
    w.per_offset = -stride * maps * w.spacing, w.per_phase = maps;
  } else {
    source = {int(a.input), padding - int(first * a.dilation), maps, fold * stride};
    target = {int(a.output), 0, maps, w.phases = fold};
    w.spacing = !may_skip ? 1 : fold == 1 ? dilation : std::gcd(stride, dilation);
    reach = (fold - 1) * stride + int(last - first) * dilation;
    w.origin = int(first * a.dilation);
    w.per_offset = maps * w.spacing, w.per_phase = -stride * maps;
  }
  w.offsets = reach / w.spacing + 1;
}

// The positions of a box's side, or the cells of its last.
int side_size(const Layout& l, bool is_source, int i, int64_t rows) {
  const Walk& w = l.walks[i];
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
    pitch = lesser(pitch * box.sizes[inner], kMostBoxBytes), rows_bytes *= l.walks[inner].rows;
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

void choose_accesses(const Layout& l, Box& box, bool is_fetched) {
  const int widest = l.chunk_elements(), channels = l.block_groups * box.slice;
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
  box.run = greater(box.vector, box.piece);
  box.sizes[kRuns] = channels / box.run, box.sizes[kPositions] = box.sides[kLast].step;
}

void spread_threads(const Layout& l, Box& box) {
  const int last[] = {kRuns, kPositions, 2, 1, 0, kSamples};
  const int first[] = {kPositions, 2, 1, 0, kRuns, kSamples};
  const int* order = l.is_planar ? first : last;
  Box trial = box;
  double least = INFINITY;
  // `together` threads have neighbouring addresses so far.
  auto search = [&](auto& self, int rank, int room, double trips, int together, bool is_whole) {
    if (rank == kDimensions) {
      const double bytes = together * box.vector * l.element_bytes();
      const double cost = trips * (1 + kBurstBytes / bytes);
      if (cost < least) least = cost, box = trial;
      return;
    }
    const int size = box.sizes[order[rank]];
    int& threads = trial.threads[order[rank]];
    for (int most = lesser(room, size); most > 0; most = threads - 1) {
      const int count = ceil_div(size, most);
      threads = ceil_div(size, count);
      self(self, rank + 1, room / threads, trips * count, is_whole ? together * threads : together,
           is_whole && count == 1 && order[rank] != kLast);
    }
  };
  search(search, 0, l.threads(), 1, 1, true);
}

}  // namespace

Layout layout_of(const Pass& pass, const Product& p) {
  const Geometry& g = pass.geometry;
  const int inputs = int(g.group_inputs()), outputs = int(g.out_channels);
  const bool oki = g.layout == KernelLayout::kOki;
  Layout l{pass.dtype};
  // Depthwise convolutions are true float32 on every engine.
  l.is_exact = pass.dtype == DType::kFloat32 &&
               (!pass.numerics.tf32 || (g.narrower_side() == 1 && g.groups > 1));
  l.is_planar = g.planar, l.transposed = pass.writes == Writes::kInput;
  if (absorbs(pass)) l.stages = pass.epilogue.stages(), l.activation = pass.epilogue.activation;
  l.groups = int(g.groups), l.out_pitch = oki ? int(g.taps()) * inputs : 1;
  l.tap_pitch = oki ? inputs : inputs * outputs, l.in_pitch = oki ? 1 : outputs;
  l.source.group_channels = inputs, l.target.group_channels = int(g.group_outputs());
  if (l.transposed) std::swap(l.source.group_channels, l.target.group_channels);
  l.source.slice = p.source_slice, l.target.slice = p.target_slice;
  for (int i = 0; i < kAxes; ++i) {
    const bool may_skip = i < kLast || p.source_slice % l.chunk_elements() == 0;
    set_axis(l, i, g.axes[i], i == kLast ? p.fold : 1, i < p.mapped_axes, may_skip);
    if (i == kLast || !p.takes_turns || l.walks[i].phases == 1) continue;
    l.target.sides[i].scale = l.walks[i].turns = std::exchange(l.walks[i].phases, 1);
    l.target.sides[i].step = 1;
  }
  l.splits = l.block_groups = l.bands = l.stacks = l.buffers = 1;
  return l;
}

Sizes all_rows(const Pass& pass, const Layout& l) {
  Sizes rows{int(pass.samples_per_instance()) * l.maps()};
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
    l.walks[i].rows = tile[1 + i], l.walks[i].tiles = ceil_div(all[1 + i], tile[1 + i]);
    l.source.sizes[i] = side_size(l, true, i, tile[1 + i]);
    l.target.sizes[i] = side_size(l, false, i, tile[1 + i]);
  }
  l.source.sizes[kSamples] = l.target.sizes[kSamples] = tile[0];
  choose_accesses(l, l.source, true), choose_accesses(l, l.target, !gathers);
  return lay_out(l, l.source, true) && lay_out(l, l.target, false);
}

void spread_threads(Layout& l) { spread_threads(l, l.source), spread_threads(l, l.target); }

}  // namespace jaxconv::conv::tailored
