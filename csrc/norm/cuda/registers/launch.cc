#include "norm/cuda/registers/launch.h"

#include <climits>
#include <cmath>
#include <numeric>

#include "norm/cuda/gradients.h"
#include "runtime/jit/cuda/module.h"

namespace jaxconv::norm::registers {
namespace {

constexpr int kWarp = 32, kSectorBytes = 32;
// In a thread, of x and dy together. Fewer leave too few loads in flight, and more too few threads.
constexpr int kBestValues = 32;
constexpr int kMostValues = 64, kMostOwnChannels = 32;  // of each tensor
// With more in a thread, a multiprocessor has registers for only one block.
constexpr int kMostFloatsInCompany = 100;
// Threads for each multiprocessor. With gradients to sum, each block ends in a row of sums, so
// there are about as many as are resident at once. Otherwise, fewer rounds balance better.
constexpr int kSummingThreads = 512, kThreadsOtherwise = 4096;
// With fewer, the idle subblocks of a segment's last block would show.
constexpr int kLeastRounds = 4;
// A subgrid loses a microsecond or two on each sample, which shows below these sizes.
constexpr int kMostSampleBytes = 24 << 10, kMostPositions = 64, kMostPlanarPositions = 2048;

Shape shape_of(const Problem& p) {
  auto dtype_of = [](const Parameter& one) { return one ? one.dtype : DType::kByte; };
  Shape s{p.dtype, p.result_dtype, p.backward, p.channels_last, p.takes_no_mean};
  s.positions = int(p.positions), s.group_channels = int(p.group_channels()),
  s.groups = int(p.groups);
  s.vector =
      std::gcd(p.widest_access(p.channels_last), p.channels_last ? s.group_channels : s.positions);
  s.input_bias = dtype_of(p.input_bias);
  s.scale = dtype_of(p.epilogue.scale), s.bias = dtype_of(p.epilogue.bias);
  s.has_residual = bool(p.epilogue.residual), s.residual_is_y = p.affine_weight == 0;
  s.has_dskip = bool(p.dskip);
  s.wants_dx = bool(p.dx), s.wants_dresidual = bool(p.dresidual),
  s.wanted_gradients = p.wanted_gradients();
  return s;
}

int floats_held(const Shape& s) {
  const int parameters = (s.scale != DType::kByte) + (s.bias != DType::kByte) +
                         (s.input_bias != DType::kByte) + __builtin_popcount(s.wanted_gradients);
  return s.channel_slots() *
         ((1 + s.is_backward) * s.position_slots() * s.vector + parameters * s.vector_channels());
}

// The relative time: idle lanes, sectors that an access only partly uses, the subblock's size, and
// too few warps to hide latency.
double cost_of(const Shape& s, int best_values) {
  const int values = s.channel_slots() * s.position_slots() * s.vector;
  if (values > kMostValues || s.channel_slots() * s.vector_channels() > kMostOwnChannels)
    return INFINITY;
  // Sums over positions stay within a warp.
  if (s.lanes() > kThreads || (s.channels_last && s.lanes() > kWarp && s.position_lanes > 1))
    return INFINITY;
  int together = s.position_lanes;
  if (s.channels_last) {
    const int subblocks = s.channel_slots() == 1 ? std::clamp(kWarp / s.lanes(), 1, s.groups) : 1;
    together = s.channel_lanes * subblocks;
  } else if (s.position_slots() == 1) {
    together *= s.channel_lanes;
  }
  const double idle = double(values) * s.lanes() / (s.positions * s.group_channels);
  const double bytes = together * s.vector * size_of(s.dtype);
  return std::sqrt(idle) * (1 + 0.5 * kSectorBytes / bytes) *
         (1 + 0.15 * std::abs(std::log2(double(values) / best_values))) *
         (s.lanes() > kWarp ? 1.1 : 1) * (floats_held(s) > kMostFloatsInCompany ? 1.5 : 1);
}

}  // namespace

std::optional<Config> choose_config(const Problem& p, const cuda::Device& device,
                                    int64_t workspace_bytes, const Overrides& overrides) {
  if (p.group_size() > kThreads * kMostValues || p.batch * p.groups > INT_MAX / 2 ||
      p.positions * p.channels > INT_MAX)
    return {};
  Config config{};
  Shape s = shape_of(p);
  double least = INFINITY;
  for (s.position_lanes = 1; s.position_lanes <= kWarp; s.position_lanes *= 2) {
    for (s.channel_lanes = 1; s.channel_lanes < 2 * s.group_channels; s.channel_lanes *= 2) {
      const double cost = cost_of(s, overrides.values ?: kBestValues / (1 + p.backward));
      if (cost < least) least = cost, config.shape = s;
    }
  }
  if (least == INFINITY) return {};

  const int64_t samples = p.epilogue.samples_sharing(
      p.prologue.samples_sharing(p.input_bias.shared_by(p.samples_summed_together())));
  config.segments = int(p.batch / samples);
  const int64_t row_bytes = config.segments * p.gradient_count() * p.channels * sizeof(float);
  // Where a block has several whole samples, their sums need only one row.
  const int64_t sample_lanes = p.groups * config.shape.lanes(), in_block = kThreads / sample_lanes;
  const bool adds_up =
      row_bytes && kThreads % sample_lanes == 0 && samples >= kLeastRounds * in_block;
  const int together = config.shape.parts_per_row = adds_up ? int(in_block) : 1;
  const int threads = overrides.waves ? overrides.waves * kThreads
                      : row_bytes     ? kSummingThreads * (together > 1 ? 1 : 2)
                                      : kThreadsOtherwise;
  int64_t rows = device.multiprocessors * threads / (config.segments * sample_lanes * together);
  const int64_t budget =
      cuda::partial_sum_budget(p.batch * p.positions * p.channels * size_of(p.dtype));
  if (row_bytes) rows = lesser(rows, lesser(budget, workspace_bytes) / row_bytes);
  const int64_t rounds = ceil_div(samples, greater(rows, 1) * together);
  rows = ceil_div(samples, rounds * together);
  config.parts = int(rows * together);
  config.workspace_bytes = rows * row_bytes;
  if (config.workspace_bytes > workspace_bytes) return {};
  return config;
}

bool beats_cooperative(const Problem& p) {
  if (!p.channels_last) return p.positions <= kMostPlanarPositions && !p.is_interleaved();
  return p.positions * p.channels * size_of(p.dtype) <= kMostSampleBytes ||
         p.positions <= kMostPositions;
}

void run(const Problem& p, const Config& config, Workspace workspace, const Context& context) {
  const int together = config.shape.parts_per_row;
  const int64_t parts = int64_t(config.segments) * config.parts, rows = parts / together;
  const int64_t blocks = ceil_div(parts * p.groups * config.shape.lanes(), kThreads);
  const int floats = greater(2 * kThreads / kWarp, together > 1 ? together * p.channels : 0);
  const cuda::Grid grid{blocks, kThreads, floats * int(sizeof(float))};
  summing(p, workspace.take(config.workspace_bytes), rows, context, [&](const GradientSums& sums) {
    const Launch launch{
        p, sums, p.root.as<float>(), config.segments, int(p.batch / config.segments), config.parts};
    jit::Module::of(config.source(p))->launch("jaxconv_norm_registers", grid, context, &launch);
  });
}

}  // namespace jaxconv::norm::registers
