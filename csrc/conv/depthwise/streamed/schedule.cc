#include <algorithm>
#include <climits>

#include "conv/depthwise/streamed/kernel.h"
#include "device/cuda/partial_sums.h"

namespace jaxconv::conv::depthwise::streamed {
namespace {

// The cost model counts steps. Starting a part and adding up its sums each take about this many.
constexpr double kStepsToStart = 2, kStepsToSum = 2;
// With fewer than this share of its blocks, a multiprocessor's steps get no faster.
constexpr double kSaturatingShare = 0.7;
// Narrow slabs read in short pieces. With this many lanes, that takes twice as long.
constexpr double kHalfSpeedLanes = 1;
// Partial sums may pass their budget only to save this much time.
constexpr double kCostOfExcess = 4;
constexpr int kSectorLanes = 8, kMostThreads = 256;
constexpr int kMostWaves = 4;

// The part of a schedule that follows from the geometry.
Schedule lay_out(const Task& task, const Stencil& stencil) {
  Schedule s{stencil, !task.toward_output && stencil.stride == 1};
  Side &input = task.toward_output ? s.source : s.result,
       &output = task.toward_output ? s.result : s.source;
  const int dilations[] = {1, stencil.row_dilation, stencil.column_dilation};
  int units[kMaxRank];  // of one of a dilation's maps
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& a = task.geometry.axes[i];
    input.extent[i] = int(a.input), output.extent[i] = int(a.output);
    if (task.toward_output) {
      input.first[i] = int(-a.pad_low);
      units[i] = int(a.output);
    } else if (stencil.partner_modes[i]) {
      input.first[i] = int(-a.pad_low), output.first[i] = int(-(a.reach() / a.stride));
      units[i] = int(ceil_div(a.pad_low + a.input + a.pad_high, a.stride));
    } else {
      input.first[i] = int(-(a.pad_low % a.stride));
      output.first[i] = int(a.pad_low / a.stride - a.reach() / a.stride);
      units[i] = int(ceil_div(a.input - input.first[i], a.stride));
    }
    if (!task.toward_output && stencil.source_modes[i])
      output.low[i] = output.high[i] = int(a.output);
    else if (a.mode != kZeros)
      input.low[i] = int(a.pad_low), input.high[i] = int(a.pad_high);
    units[i] = ceil_div(units[i], dilations[i]);
  }
  const int strips = ceil_div(units[2], stencil.strip);
  s.planes = units[0] * stencil.row_dilation;
  s.tap_planes = int(task.geometry.axes[0].kernel / stencil.planes);
  s.strips = (stencil.is_line ? 1 : strips) * stencil.column_dilation;
  if (stencil.cuts_line) {
    const int filled = ceil_div(s.source.extent[2] - s.source.first[2], stencil.strip);
    s.period = std::max(strips + stencil.ages() - 1, filled);
  } else if (stencil.is_line) {
    s.period = strips;
  } else {
    // A sample's last steps are the next one's first, as far as both read nothing but padding.
    const int steps = units[1] + stencil.ages() - 1, padding = -s.source.first[1];
    const int rows = stencil.source_step() * stencil.row_dilation, empty = padding / rows;
    const int filled = ceil_div(padding + s.source.extent[1], rows);
    s.period = stencil.source_modes[1] ? steps
                                       : std::max({units[1], lesser(filled, steps), steps - empty});
  }

  s.segment_samples = int(task.samples_per_segment());
  s.segments = int(task.batch / s.segment_samples);
  s.segment_steps = int(int64_t(s.segment_samples) * s.period.value);

  s.element_bytes = size_of(task.dtype);
  s.pixel_bytes = int(task.geometry.in_channels) * s.element_bytes;
  s.words = s.pixel_bytes / stencil.word_bytes();
  s.taps = int(task.geometry.taps());
  s.tap_columns = stencil.cuts_line ? stencil.columns : int(task.geometry.axes[2].kernel);
  auto measure = [&](Side& side, int step) {
    side.row_bytes = int64_t(side.extent[2]) * s.pixel_bytes;
    side.plane_bytes = side.extent[1] * side.row_bytes;
    side.sample_bytes = side.extent[0] * side.plane_bytes;
    side.step_bytes =
        step * (stencil.is_line ? int64_t(stencil.strip) * stencil.column_dilation * s.pixel_bytes
                                : stencil.row_dilation * side.row_bytes);
    side.wrap_bytes = side.sample_bytes - (s.period.value - 1) * side.step_bytes;
  };
  measure(s.source, stencil.source_step());
  measure(s.result, stencil.result_step());

  s.shared_bytes = stencil.depth() * stencil.step_pitch() * stencil.word_bytes();
  if (stencil.is_tensor()) return s;
  // In the end, sums replace the queue.
  const int floats = stencil.threads() * stencil.word_bytes() / s.element_bytes * sizeof(float);
  s.shared_bytes = std::max({s.shared_bytes, stencil.correlates() * (stencil.taps() + 1) * floats,
                             task.neighbours.partial_floats() * floats});
  return s;
}

}  // namespace

std::optional<Schedule> choose_schedule(const Task& task, const Stencil& stencil,
                                        const cuda::Device& device, int64_t workspace_bytes,
                                        const Overrides& overrides) {
  Schedule s = lay_out(task, stencil);
  if (task.geometry.kernel_size() > INT_MAX / 8 || task.batch * s.period.value >= INT_MAX / 2 ||
      int64_t(s.strips.value) * s.planes.value >= INT_MAX / 2 / kMostThreads)
    return {};
  int resident = stencil.blocks;
  while (resident > 0 && s.shared_bytes > device.shared_bytes_per_block(resident)) --resident;
  if (resident == 0) return {};

  const int words = s.words, steps = s.segment_steps;
  const int64_t budget = cuda::partial_sum_budget(task.input_bytes());
  const int threads = stencil.threads();
  auto part_threads = [&](int lanes) {
    return int64_t(lanes) * stencil.spacing() * s.strips.value * s.planes.value;
  };
  std::optional<Schedule> best;
  double best_cost = 1e300;
  auto consider = [&](int lanes, int64_t parts) {
    s.part_steps = int(ceil_div(steps, std::clamp<int64_t>(parts, 1, steps)));
    s.parts = ceil_div(steps, s.part_steps);
    s.lanes = lanes, s.slabs = ceil_div(words, lanes);
    s.segment_blocks = int(ceil_div(part_threads(lanes) * s.parts, threads));
    const int64_t bytes = task.partial_sum_bytes(s.rows_of_sums());
    if (bytes > workspace_bytes) return;
    const int64_t load = ceil_div(s.blocks(), device.multiprocessors);
    const double turns = load > resident ? double(round_up(load, resident))
                                         : std::max<double>(load, kSaturatingShare * resident);
    const double each =
        s.part_steps + stencil.ages() - 1 + kStepsToStart + kStepsToSum * stencil.correlates();
    const double cost = turns * each * (1 + (lanes < words) * kHalfSpeedLanes / lanes) *
                        (bytes > budget ? kCostOfExcess * bytes / budget : 1);
    if (cost < best_cost) best_cost = cost, best = s;
  };

  auto consider_slab = [&](int lanes) {
    auto consider_load = [&](int load) {
      const int64_t blocks =
          load * device.multiprocessors / ceil_div(words, lanes) / s.tap_planes.value / s.segments;
      consider(lanes, std::max<int64_t>(blocks, 1) * threads / part_threads(lanes));
    };
    if (overrides.waves) return consider_load(overrides.waves * resident);
    for (int load = 0; load < resident; ++load) consider_load(load);
    for (int waves = 1; waves <= kMostWaves; ++waves) consider_load(waves * resident);
  };

  if (stencil.is_tensor()) consider_slab(stencil.slab_words);
  // A block adds up its threads' sums, so narrower slabs leave fewer partial sums.
  for (int most = threads; most >= kSectorLanes && !stencil.is_tensor(); most /= 2) {
    if (overrides.most_lanes && most != overrides.most_lanes) continue;
    consider_slab(words <= most ? words
                                : round_up(ceil_div(words, ceil_div(words, most)), kSectorLanes));
  }
  return best;
}

}  // namespace jaxconv::conv::depthwise::streamed
