#include "conv/depthwise/streamed/schedule.h"

#include <algorithm>
#include <climits>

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
// With fewer channels, most of the tensor kernel's warps would be idle.
constexpr int kLeastTensorChannels = 16;
// With fewer, most of a cut line's products would be of zeros.
constexpr int kLeastCutTaps = 12;
constexpr int kMostWaves = 4;

bool fits_geometry(const Stencil& s, const Geometry& g) {
  const int taps[] = {s.planes, s.cuts_line ? 1 : s.rows, s.cuts_line ? s.taps() : s.columns};
  if (s.cuts_line && g.taps() < kLeastCutTaps) return false;
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const bool fits = a.kernel == taps[i] || (i == 0 && s.splits_planes()) ||
                      (i == 2 && s.is_tensor() && a.kernel < taps[i]);
    if (!fits || a.stride != (i == 0 ? 1 : s.stride)) return false;
    if (a.kernel > 1 && a.dilation > 1) return false;
    // More padding would leave positions of dy that no window holds.
    if (greater(a.pad_low, a.pad_high) >= a.kernel) return false;
  }
  return !s.is_line() || g.axes[0].input * g.axes[1].input == 1;
}

bool does_job(const Stencil& s, const Task& task) {
  const int64_t channels = task.geometry.in_channels, element = size_of(task.dtype);
  if (channels * element % s.word_bytes()) return false;
  if (s.is_tensor() && (element != 2 || channels < kLeastTensorChannels)) return false;
  const Axis& depth = task.geometry.axes[0];
  const bool sources_are_deeper =
      task.toward_output ? depth.input > depth.output : depth.output > depth.input;
  if (s.splits_planes() && task.bias_gradient && sources_are_deeper) return false;
  if (task.gathers && !s.gathers()) return false;
  if ((task.kernel_gradient || task.gated) && !s.correlates()) return false;
  if (task.gated && task.epilogue.activates())
    return s.gates() && task.recomputes() && !task.toward_output;
  return s.stride == 1 || s.spreads() != task.toward_output;
}

int find_stencil(const Task& task, int index = 0) {
  for (; index < kStencilCount; ++index) {
    if (fits_geometry(kStencils[index], task.geometry) && does_job(kStencils[index], task)) break;
  }
  return index;
}

// The part of a schedule that follows from the geometry.
Schedule lay_out(const Task& task, int index) {
  const Stencil& stencil = kStencils[index];
  Schedule s{index, !task.toward_output && stencil.stride == 1};
  Side &input = task.toward_output ? s.source : s.result,
       &output = task.toward_output ? s.result : s.source;
  int units[kMaxRank];
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& a = task.geometry.axes[i];
    input.extent[i] = int(a.input), output.extent[i] = int(a.output);
    if (task.toward_output) {
      input.first[i] = int(-a.pad_low);
      units[i] = int(a.output);
    } else {
      input.first[i] = int(-(a.pad_low % a.stride));
      output.first[i] = int(a.pad_low / a.stride - ceil_div(a.kernel, a.stride) + 1);
      units[i] = int(ceil_div(a.input - input.first[i], a.stride));
    }
  }
  const int strips = ceil_div(units[2], stencil.strip);
  s.planes = units[0];
  s.tap_planes = int(task.geometry.axes[0].kernel / stencil.planes);
  s.strips = stencil.is_line() ? 1 : strips;
  if (stencil.cuts_line) {
    const int filled = ceil_div(s.source.extent[2] - s.source.first[2], stencil.strip);
    s.period = std::max(strips + stencil.ages() - 1, filled);
  } else if (stencil.is_line()) {
    s.period = strips;
  } else {
    // A sample's last steps are the next one's first, as far as both read nothing but padding.
    const int steps = units[1] + stencil.ages() - 1, padding = -s.source.first[1];
    const int empty = padding / stencil.source_step();
    const int filled = ceil_div(padding + s.source.extent[1], stencil.source_step());
    s.period = std::max({units[1], lesser(filled, steps), steps - empty});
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
        step * (stencil.is_line() ? int64_t(stencil.strip) * s.pixel_bytes : side.row_bytes);
    side.wrap_bytes = side.sample_bytes - (s.period.value - 1) * side.step_bytes;
  };
  measure(s.source, stencil.source_step());
  measure(s.result, stencil.result_step());

  s.shared_bytes = stencil.depth() * stencil.step_pitch() * stencil.word_bytes();
  if (stencil.is_tensor()) return s;
  // Behind the queue, a row of results waits for its activation. In the end, sums replace both.
  const int floats = stencil.threads() * stencil.word_bytes() / s.element_bytes * sizeof(float);
  if (task.epilogue.activates() && !task.gated) s.shared_bytes += stencil.results() * floats;
  s.shared_bytes = std::max(s.shared_bytes, stencil.correlates() * (stencil.taps() + 1) * floats);
  return s;
}

}  // namespace

std::string refusal(const Task& task) {
  if (std::string reason = task.refusal(); !reason.empty()) return reason;
  if (task.geometry.kernel_size() > INT_MAX / 8) return "the tensors are too large";
  if (find_stencil(task) == kStencilCount)
    return "has no stencil for this window and these channels";
  const Schedule s = lay_out(task, find_stencil(task));
  const bool small = task.batch * s.period.value < INT_MAX / 2 &&
                     int64_t(s.strips.value) * s.planes.value < INT_MAX / 2 / kMostThreads;
  return small ? "" : "the tensors are too large";
}

std::optional<Schedule> choose_schedule(const Task& task, const cuda::Device& device,
                                        int64_t workspace_bytes, const Overrides& overrides) {
  const int index = find_stencil(task, overrides.first_stencil);
  if (index == kStencilCount) return {};
  const Stencil& stencil = kStencils[index];
  Schedule s = lay_out(task, index);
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
