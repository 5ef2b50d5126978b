// The ways in which a pass can become a matrix product.
#include <algorithm>
#include <numeric>

#include "conv/dense/implicit_gemm/cut.h"

namespace jaxconv::conv::implicit_gemm {
namespace {

// Folding further only multiplies zeros, unless it saves padding the channels.
constexpr int kMostFold = 32, kMostFoldedColumns = 32, kMostUnpaddedColumns = 256;
// What the GPUs with the least shared memory give a block, less room for the results.
constexpr int kMostWindowBytes = 80 << 10;

// The first and the last tap that ever meet the input. On a small map, the rest see only padding.
std::pair<int64_t, int64_t> live_taps(const Axis& a) {
  if (a.mode != kZeros) return {0, a.kernel - 1};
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
  ProductAxis& w = l.axes[i] = {1, 1, maps};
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
  source.mode = int(a.mode), source.repeats = int(a.repeats);
}

// Where one row spans the axis, its depth need not cover any zeros of the padding.
void clip_offsets(ProductAxis& w, Side& source, const Side& target) {
  if (source.mode != kZeros || w.maps * w.spacing > 1 || target.lead + target.extent > w.phases)
    return;
  const int skipped = std::clamp(source.lead, 0, w.offsets - 1);
  source.lead -= skipped, w.origin += skipped * w.per_offset;
  w.offsets = std::clamp(source.lead + source.extent, 1, w.offsets - skipped);
}

int source_channels(const Pass& pass) {
  const Geometry& g = pass.geometry;
  return int(pass.writes == Writes::kInput ? g.group_outputs() : g.group_inputs());
}

int target_channels(const Pass& pass) {
  const Geometry& g = pass.geometry;
  return int(pass.writes == Writes::kInput ? g.group_inputs() : g.group_outputs());
}

// The fewest channels that make a cell whole chunks.
int least_slice(const Pass& pass, int fold, int channels) {
  const int chunk = kChunkBytes / size_of(pass.dtype);
  const int stride = pass.writes == Writes::kInput ? 1 : int(pass.geometry.axes[kLast].stride);
  return round_up(channels, chunk / std::gcd(chunk, fold * stride));
}

// `whole`, and even slices of up to 256, 128 and so on channels.
std::vector<int> slices_of(int channels, int multiple, std::vector<int> whole) {
  constexpr int kWidest = 256;
  if (channels > 2 * kWidest) whole.clear();
  for (int most = kWidest; most >= multiple; most /= 2) {
    if (most < channels)
      whole.push_back(round_up(ceil_div(channels, ceil_div(channels, most)), multiple));
  }
  whole.erase(std::unique(whole.begin(), whole.end()), whole.end());
  return whole;
}

bool is_worth_folding(const Pass& pass, int fold) {
  const int sources = source_channels(pass);
  const int64_t phases = pass.writes == Writes::kInput ? pass.geometry.axes[kLast].stride : 1;
  const bool saves_padding =
      fold > 1 && least_slice(pass, fold, sources) < least_slice(pass, fold / 2, sources);
  return fold == 1 || fold * phases * target_channels(pass) <=
                          (saves_padding ? kMostUnpaddedColumns : kMostFoldedColumns);
}

// Of those that `products_for` lists, the one whose window takes least room.
Layout smallest_layout(const Pass& pass) {
  const int sources = lesser(source_channels(pass), kChunkBytes / size_of(pass.dtype));
  int best = 1;
  for (int fold = 2; fold <= kMatrixColumns; fold *= 2) {
    if (is_worth_folding(pass, fold) &&
        least_slice(pass, fold, sources) < least_slice(pass, best, sources))
      best = fold;
  }
  const int targets = lesser(target_channels(pass), kMatrixColumns);
  return layout_of(pass, {best, kAxes, true, least_slice(pass, best, sources), targets});
}

}  // namespace

std::vector<Product> products_for(const Pass& pass) {
  const Axis* axes = pass.geometry.axes;
  const int sources = source_channels(pass), targets = target_channels(pass);
  const int chunk = kChunkBytes / size_of(pass.dtype);
  const bool transposed = pass.writes == Writes::kInput;
  auto is_dilated = [&](int i) { return axes[i].reach() >= axes[i].kernel && axes[i].stride == 1; };
  std::vector<Product> all;
  for (int mapped_axes : {0, kLast, kAxes}) {
    if (mapped_axes == kLast && !is_dilated(0) && !is_dilated(1)) continue;
    if (mapped_axes == kAxes && !is_dilated(kLast)) continue;
    for (int fold = 1; fold <= kMostFold; fold *= 2) {
      const int least = least_slice(pass, fold, sources);
      if (!is_worth_folding(pass, fold)) continue;
      for (bool takes_turns : {false, true}) {
        if (takes_turns && (!transposed || axes[0].stride * axes[1].stride == 1)) continue;
        for (int source : slices_of(sources, chunk, {least, round_up(sources, chunk)})) {
          for (int target : slices_of(targets, kMatrixColumns, {targets}))
            all.push_back({fold, mapped_axes, takes_turns, source, target});
        }
      }
    }
  }
  return all;
}

Layout layout_of(const Pass& pass, const Product& p) {
  const Geometry& g = pass.geometry;
  const KernelPitches pitches = g.pitches();
  Layout l{pass.dtype, pass.kernel_dtype()};
  // Depthwise convolutions are true float32 on every engine.
  l.is_exact = pass.dtype == DType::kFloat32 &&
               (!pass.numerics.tf32 || (g.narrower_side() == 1 && g.groups > 1));
  l.is_planar = g.planar, l.transposed = pass.writes == Writes::kInput;
  if (absorbs(pass)) l.stages = pass.epilogue.stages();
  l.neighbours = pass.neighbours.stages(), l.partial_floats = pass.neighbours.partial_floats();
  if (g.head) l.join_head = int(g.join_head()), l.join_period = int(g.join_period());
  l.groups = int(g.groups), l.first_tap = int(pitches.first), l.tap_pitch = int(pitches.tap);
  l.out_pitch = int(pitches.output), l.in_pitch = int(pitches.input);
  l.source.group_channels = int(g.group_inputs()), l.target.group_channels = int(g.group_outputs());
  if (l.transposed) std::swap(l.source.group_channels, l.target.group_channels);
  l.source.slice = p.source_slice, l.target.slice = p.target_slice;
  for (int i = 0; i < kAxes; ++i) {
    const bool may_skip = i < kLast || p.source_slice % l.chunk_elements() == 0;
    set_axis(l, i, g.axes[i], i == kLast ? p.fold : 1, i < p.mapped_axes, may_skip);
    if (i == kLast || !p.takes_turns || l.axes[i].phases == 1) continue;
    l.target.sides[i].scale = l.axes[i].turns = std::exchange(l.axes[i].phases, 1);
    l.target.sides[i].step = 1;
  }
  // A kernel's gradient needs every phase to have every tap.
  if (pass.writes != Writes::kKernel)
    clip_offsets(l.axes[kLast], l.source.sides[kLast], l.target.sides[kLast]);
  l.splits = l.block_groups = l.bands = l.stacks = l.buffers = 1;
  return l;
}

bool window_fits(const Pass& pass) {
  Layout l = smallest_layout(pass);
  return set_tile(pass, l, {1, 1, 1, 1}) &&
         l.columns() <= 8 * kMostColumnMatrices * kMatrixColumns &&
         l.source.bytes + l.depth() / l.chunk_elements() * int(sizeof(int)) <= kMostWindowBytes;
}

int64_t least_packed_bytes(const Pass& pass) {
  Layout l = smallest_layout(pass);
  l.matrix_columns = ceil_div(l.columns(), kMatrixColumns);
  return pass.instances * l.matrices_per_instance() * kMatrixBytes;
}

}  // namespace jaxconv::conv::implicit_gemm
