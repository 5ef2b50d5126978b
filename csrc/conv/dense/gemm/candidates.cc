// Lists the ways in which the implicit-GEMM kernels can run a pass, each with an estimate of its
// time. The rates are an H100's, per multiprocessor. benchmarks/sweep_gemm.cc checks the estimates.
#include <cmath>

#include "conv/dense/gemm/correlate.h"
#include "conv/dense/gemm/gather.h"

namespace jaxconv::conv::gemm {
namespace {

constexpr int kSchedulers = 4;
constexpr double kCyclesPerProduct = 1.8, kCyclesPerGroupProduct = 1.1;  // for 16 x 8 sums
constexpr double kLatencyThroughL1 = 120;
constexpr double kCyclesPerMatrixLoad = 4;
constexpr double kSharedBytesPerCycle = 128, kL2BytesPerCycle = 24, kDramBytesPerCycle = 12.5;
constexpr double kInstructionsPerBox = 150, kInstructionsPerChunk = 0.6;  // of a warp
constexpr double kLatencyPerTile = 800, kLatencyPerStep = 60;

// How much longer rows of `bytes` take than their size says: memory serves 64 bytes at a time.
double access_penalty(const Box& box, DType dtype) {
  const int bytes = box.chunks.value * kChunkBytes;
  return bytes >= box.channels * size_of(dtype) ? 1 : 1 + 16.0 / bytes;
}

double chunks_in(const Box& box) { return double(box.pixels) * box.chunks.value; }

// What moving one box costs.
void add_traffic(Load& load, const Box& box, DType dtype, int warps) {
  const double bytes = chunks_in(box) * kChunkBytes;
  load.shared_memory += bytes / kSharedBytesPerCycle;
  load.l2 += bytes * access_penalty(box, dtype) / kL2BytesPerCycle;
  if (box.mapped_bytes) return;
  const double instructions = warps * kInstructionsPerBox + chunks_in(box) * kInstructionsPerChunk;
  load.instructions += instructions / kSchedulers;
  load.latency += 3 * instructions / warps;
}

// And what `steps` of each warp cost. The columns of a group of warps are read once for all four.
void add_products(Load& load, WarpTile tile, double steps, int warps) {
  const double instructions = tile.at_once ? tile.matrices() / tile.at_once : tile.matrices();
  const double own_loads = tile.rows + 0.25 + (tile.at_once ? 0 : tile.columns / 2.0);
  const double loads = own_loads + (tile.at_once ? tile.matrices() / 2.0 / kGroupWarps : 0);
  const double products =
      tile.matrices() * (tile.at_once ? kCyclesPerGroupProduct : kCyclesPerProduct);
  load.tensor_cores += warps * steps * products;
  load.shared_memory += warps * steps * loads * kCyclesPerMatrixLoad;
  load.instructions += warps * steps * (instructions + 5 * own_loads + 12) / kSchedulers;
  load.latency += kLatencyPerTile + steps * (kLatencyPerStep + products * kSchedulers);
}

// What a tile's share of the tensors costs, each read or written once.
double dram_cycles(const Pass& pass, double shares) {
  const double elements = pass.batch * (pass.geometry.input_size() + pass.geometry.output_size());
  return elements * size_of(pass.dtype) / shares / kDramBytesPerCycle;
}

std::string name_of(WarpTile tile, const Tiling& t, int warps) {
  const Divisor* size = t.target.size;
  return concat(tile.at_once ? "gemm wgmma" : "gemm mma", " warps=", warps, "x", tile.rows, "x",
                tile.columns, " tile=", size[0].value, "x", size[1].value, "x", size[2].value, "x",
                size[3].value, " bands=", t.bands.per_slab, " slices=", t.bands.slices.value);
}

// Counts of slices that leave each 8 to 256 channels.
std::vector<int> slice_counts(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const int64_t sources = pass.writes == Writes::kInput ? g.group_outputs() : g.group_inputs();
  std::vector<int> counts;
  for (int channels : {256, 128, 64, 32, 16, 8}) {
    const int count = int(ceil_div(sources, channels));
    if (counts.empty() || counts.back() != count) counts.push_back(count);
  }
  return counts;
}

// A band of twice the channels that a group has would mostly multiply zeros.
bool is_wasteful(int band_width, int narrowest, const Pass& pass) {
  const Geometry& g = pass.geometry;
  const int64_t targets = pass.writes == Writes::kInput ? g.group_inputs() : g.group_outputs();
  return band_width > narrowest && band_width >= 2 * targets;
}

void add_phases(Gather& gather, const Geometry& g) {
  const Tiling& t = gather.tiling;
  gather.phase_count = t.target.scale[1] * t.target.scale[2] * t.target.scale[3];
  for (int index = 0; index < gather.phase_count; ++index) {
    Phase& phase = gather.phases[index];
    phase.units = t.bands.slice / kUnit;
    for (int i = kMaxRank - 1, rest = index; i >= 0; rest /= t.target.scale[1 + i--]) {
      const Axis& a = g.axes[i];
      const int kernel = gather.kernel_extent[i] = int(a.kernel), dilation = int(a.dilation);
      Phase::Taps& taps = phase.taps[i] = {0, 1, 0, dilation, kernel};
      if (gather.transposed) {
        const int stride = int(a.stride),
                  padded = (phase.shift.along[1 + i] = rest % stride) + a.pad_low;
        taps = {padded % stride, stride, padded / stride - t.source.start[1 + i], -dilation,
                ceil_div(kernel - padded % stride, stride)};
      }
      phase.units *= taps.count;
    }
    phase.steps = ceil_div(phase.units, 2);
    gather.most_steps = greater(gather.most_steps, greater(phase.steps, 1));
  }
}

std::optional<Rated<Gather>> rate_gather(const Pass& pass, const Gather& asked,
                                         const cuda::Device& device) {
  Gather g = asked;
  const WarpTile tile = kGatherTiles[g.warp_tile];
  const Tiling& t = g.tiling;
  const int warps = g.warps, slabs = t.bands.slabs.value;
  const bool holds_weights = g.holds_weights;
  if (tile.at_once && (!holds_weights || warps / t.bands.per_slab < kGroupWarps)) return {};
  g.by_warp_groups = tile.at_once, g.instances = int(pass.instances);
  add_phases(g, pass.geometry);
  g.jobs_per_instance = t.tiles_per_instance() * slabs;
  g.jobs = g.instances * g.jobs_per_instance.value;
  const int resident = resident_blocks(tile, warps, g.shared_bytes(), device);
  g.blocks = lesser(g.jobs, resident * device.multiprocessors);
  if (holds_weights) g.blocks = g.instances == 1 ? g.blocks / slabs * slabs : 0;
  if (!g.blocks) return {};

  Load load{};
  for (int phase = 0; phase < g.phase_count; ++phase) {
    for (int slice = 0; slice < t.bands.slices.value; ++slice) {
      add_traffic(load, t.source, pass.dtype, warps);
      add_products(load, tile, g.phases[phase].steps, warps);
      if (!holds_weights) load.latency += g.phases[phase].steps * kLatencyThroughL1;
    }
    add_traffic(load, t.target, pass.dtype, warps);
  }
  load.dram = dram_cycles(pass, g.jobs);
  const double rounds = (double(g.jobs) / g.blocks + ceil_div(g.jobs, g.blocks)) / 2;
  return Rated<Gather>{g, rounds * load.cycles(ceil_div(g.blocks, device.multiprocessors)),
                       concat(name_of(tile, t, warps), holds_weights ? " held" : " cached")};
}

// A group of warps has the bands, and reads the source by itself: in rows of 8 neighbouring pixels,
// and at even steps across the taps of one instruction.
bool suits_warp_groups(const Correlate& c, WarpTile tile) {
  const Tiling& t = c.tiling;
  const int units = c.slice_units.value;
  return t.bands.per_slab >= kGroupWarps && c.runs == 1 && t.bands.groups_per_slab == 1 &&
         t.source.mapped_bytes && t.source.panels == 1 && t.source.swizzle_mask &&
         t.stride[3] == 1 && t.target.size[3].value % (kStep / 2) == 0 &&
         t.target.mapped_bytes == t.target.pixels * t.target.chunks.value * kChunkBytes &&
         tile.at_once % units == 0 && c.kernel_extent[2].value % (tile.at_once / units) == 0;
}

std::optional<Rated<Correlate>> rate_correlate(const Pass& pass, const Correlate& asked,
                                               int64_t workspace, const cuda::Device& device) {
  Correlate c = asked;
  const WarpTile tile = kCorrelateTiles[c.warp_tile];
  const Tiling& t = c.tiling;
  for (int i = 0; i < kMaxRank; ++i) {
    c.kernel_extent[i] = int(pass.geometry.axes[i].kernel);
    c.dilation[i] = int(pass.geometry.axes[i].dilation);
  }
  c.taps = int(pass.geometry.taps()), c.instances = int(pass.instances);
  c.slice_units = t.bands.slice / kUnit;
  c.pieces = ceil_div(c.units(), c.runs * tile.columns), c.parts = 1;
  const bool has_idle_warps = c.runs > 1 && c.runs * tile.columns >= 2 * c.units();
  if (has_idle_warps || c.splits * kStep > t.target.pixels) return {};
  if (tile.at_once && !suits_warp_groups(c, tile)) return {};

  const int warps = c.warps(), tiles = t.tiles_per_instance();
  const int exit_bytes = warps * exit_floats(tile) * sizeof(float);
  c.buffer_bytes = t.source.bytes + t.target.bytes;
  c.table_start = lesser(tiles, kBuffers) * c.buffer_bytes;
  c.arrivals_start = greater(c.table_start + t.target.pixels * int(sizeof(int)), exit_bytes);
  const int resident = resident_blocks(tile, warps, c.arrivals_start + kArrivalBytes, device);
  if (!resident) return {};
  const int64_t row_bytes = c.kernel_size() * c.instances * sizeof(float);
  const int64_t parts =
      lesser(resident * device.multiprocessors / c.blocks(), workspace / row_bytes);
  c.parts = ceil_div(tiles, ceil_div(tiles, greater(parts, 1)));

  Load load{};
  add_traffic(load, t.source, pass.dtype, warps);
  add_traffic(load, t.target, pass.dtype, warps);
  const int halves = size_of(pass.dtype) / 2, steps = ceil_div(t.target.pixels / kStep, c.splits);
  add_products(load, tile, halves * steps, warps);
  load.dram = dram_cycles(pass, double(c.blocks()) / c.parts * tiles);

  const double sums = c.parts > 1 ? 2.0 * c.workspace_bytes() : row_bytes / 2 * halves;
  Load exit{};
  exit.instructions = 60.0 * tile.matrices() * warps / c.splits / kSchedulers;
  exit.latency = 2 * kLatencyPerTile + 200.0 * tile.matrices() / c.splits;
  exit.dram = sums / c.blocks() / (c.parts > 1 ? kL2BytesPerCycle : kDramBytesPerCycle);
  auto wave = [&](int blocks) {
    return blocks ? ceil_div(tiles, c.parts) * load.cycles(blocks) + exit.cycles(blocks) : 0;
  };
  const int64_t blocks = ceil_div(c.blocks(), device.multiprocessors);
  return Rated<Correlate>{c, blocks / resident * wave(resident) + wave(blocks % resident),
                          concat(name_of(tile, t, warps), " runs=", c.runs, " parts=", c.parts)};
}

}  // namespace

std::vector<Rated<Gather>> gathers_for(const Pass& pass, const cuda::Device& device) {
  std::vector<Rated<Gather>> all;
  for (int index = 0; index < int(std::size(kGatherTiles)); ++index) {
    const WarpTile tile = kGatherTiles[index];
    if (is_wasteful(tile.columns * kUnit, kUnit, pass) || (tile.at_once && device.capability != 90))
      continue;
    for (int warps : {4, 8}) {
      for (int bands = 1; bands <= warps; bands *= 2) {
        for (int slices : slice_counts(pass)) {
          const int pixels = warps / bands * tile.rows * kStep;
          const auto t = gemm::tile(pass, {pixels, tile.columns * kUnit, bands, slices}, device);
          if (!t) continue;
          Gather g{pass.dtype, index, *t, pass.writes == Writes::kInput};
          for (bool holds_weights : {true, false}) {
            g.warps = warps, g.holds_weights = holds_weights;
            if (auto rated = rate_gather(pass, g, device)) all.push_back(*rated);
          }
        }
      }
    }
  }
  return all;
}

std::vector<Rated<Correlate>> correlations_for(const Pass& pass, const cuda::Device& device,
                                               int64_t workspace_bytes) {
  std::vector<Rated<Correlate>> all;
  const int tiles = pass.dtype == DType::kFloat32 ? kFloatTiles : std::size(kCorrelateTiles);
  for (int index = 0; index < tiles; ++index) {
    const int width = kCorrelateTiles[index].rows * kStep;
    if (is_wasteful(width, kStep, pass)) continue;
    for (int pixels : {64, 128, 256, 512}) {
      for (int bands = 1; bands <= kMaxWarps; bands *= 2) {
        for (int slices : slice_counts(pass)) {
          const auto t = tile(pass, {pixels, width, bands, slices}, device);
          if (!t || (pixels > 64 && t->target.pixels <= pixels / 2)) continue;
          for (int warps : {1, 4, 8}) {
            if (warps == 1 && t->target.pixels >= 4 * kStep) continue;  // Four have enough to do.
            for (int runs = 1; runs * bands <= warps; runs *= 2) {
              Correlate c{pass.dtype, index, *t};
              c.runs = runs, c.splits = warps / runs / bands;
              if (auto rated = rate_correlate(pass, c, workspace_bytes, device))
                all.push_back(*rated);
            }
          }
        }
      }
    }
  }
  return all;
}

}  // namespace jaxconv::conv::gemm
