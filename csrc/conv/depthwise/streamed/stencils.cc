// Which stencil a task gets.
#include "conv/depthwise/streamed/kernel.h"

namespace jaxconv::conv::depthwise::streamed {
namespace {

// With fewer channels, most of the tensor kernel's warps would be idle.
constexpr int kLeastTensorChannels = 16;
// With fewer, most of a cut line's products would be of zeros.
constexpr int kLeastCutTaps = 12;
// Of a thread's 255 registers, these may hold values. The rest are for addresses and counters.
constexpr int kMostValues = 225, kOtherRegisters = 40, kRegistersPerBlockThread = 512;
// Strips of 7 divide the usual sides of feature maps. A stride makes a strip's sources longer.
constexpr int kStrip = 7, kStridedStrip = 4, kLineStrip = 16, kMostBlocks = 5;
// These keep a row of sources within a cursor's mask, and a row of results within half of one.
constexpr int kMostColumns = 40, kMostStride = 4;

// For these windows, benchmarks/sweep_depthwise.cc has found better than the rule below. The first
// that fits is taken.
// clang-format off
constexpr Stencil kSwept[] = {
    {1, 5,  8, 1, Job::kGather,  8, 2, 2}, {1, 5,  8, 1, Job::kCorrelate,  8, 2, 2},
    {1, 7,  8, 1, Job::kGather,  8, 1, 4}, {1, 7,  8, 1, Job::kCorrelate,  8, 1, 4},
    {1, 4,  8, 1, Job::kGather,  8, 1, 4, /*cuts_line=*/true},
    {1, 4,  8, 1, Job::kCorrelate, 8, 1, 4, /*cuts_line=*/true},
    {1, 3,  3, 1, Job::kGather,  7, 5},    {1, 3,  3, 1, Job::kBoth,       7, 2},
    {1, 3,  3, 2, Job::kGather,  4, 5},    {1, 3,  3, 2, Job::kBoth,       4, 2},
    {1, 5,  5, 1, Job::kGather,  7, 2},    {1, 5,  5, 1, Job::kCorrelate,  7, 3},
    {1, 5,  5, 2, Job::kGather,  4, 3},    {1, 5,  5, 2, Job::kBoth,       2, 2},
    {1, 7,  7, 1, Job::kGather,  4, 2},    {1, 7,  7, 1, Job::kCorrelate,  7, 2},
    {3, 3,  3, 1, Job::kGather,  7, 3},    {3, 3,  3, 1, Job::kBoth,       7, 2},
    {1, 1,  3, 1, Job::kGather, 16, 4},    {1, 1,  3, 1, Job::kBoth,      16, 2},
    {1, 1,  4, 1, Job::kGather, 16, 4},    {1, 1,  4, 1, Job::kBoth,      16, 2},
    {1, 1,  5, 1, Job::kGather, 16, 4},    {1, 1,  5, 1, Job::kBoth,      16, 2},
    {1, 1, 31, 1, Job::kGather, 16, 3},    {1, 1, 31, 1, Job::kCorrelate, 16, 2},
};
// clang-format on

bool is_line(const Geometry& g) {
  return std::all_of(g.axes, g.axes + 2, [](const Axis& a) {
    return a.input * a.output * a.kernel == 1 && a.pad_low == 0;
  });
}

bool has_window(const Stencil& s, const Geometry& g) {
  const int taps[] = {s.planes, s.cuts_line ? 1 : s.rows, s.cuts_line ? s.taps() : s.columns};
  if (s.cuts_line && g.taps() < kLeastCutTaps) return false;
  for (int i = 0; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const bool fits = a.kernel == taps[i] || (i == 0 && s.splits_planes()) ||
                      (i == 2 && s.is_tensor() && a.kernel < taps[i]);
    if (!fits || (i >= 2 * s.is_line && a.stride != (i == 0 ? 1 : s.stride))) return false;
    const bool may_dilate = i > 0 && !s.is_tensor() && s.stride == 1;
    if (a.reach() >= a.kernel && (!may_dilate || a.dilation > lesser(a.input, a.output)))
      return false;
    // More padding would leave positions of dy that no window holds.
    if (greater(a.pad_low, a.pad_high) > a.reach()) return false;
  }
  if (s.planes > 1 && s.stride > 1) return false;  // Spreading does not reverse the planes.
  return s.is_line == is_line(g);
}

bool takes_channels(const Stencil& s, const Task& task) {
  const int64_t channels = task.geometry.in_channels, element = size_of(task.dtype);
  if (channels * element % s.word_bytes()) return false;
  return !s.is_tensor() || (element == 2 && channels >= kLeastTensorChannels);
}

Gate gate_of(const Task& task) {
  if (task.differentiates) return Gate::kResult;
  if (!task.gated || !task.epilogue.activates()) return Gate::kNone;
  return task.recomputes() ? Gate::kRecomputed : Gate::kSaved;
}

bool does_job(const Stencil& s, const Task& task) {
  const Axis& depth = task.geometry.axes[0];
  const bool sources_are_deeper =
      task.toward_output ? depth.input > depth.output : depth.output > depth.input;
  if (s.splits_planes() && task.bias_gradient && sources_are_deeper) return false;
  if (task.gathers && !s.gathers()) return false;
  if ((task.kernel_gradient || task.bias_gradient) && !s.correlates()) return false;
  if (task.neighbours && task.toward_output && s.correlates()) return false;
  // They gate the padding too, where an expression's derivative need not be finite.
  if (task.gated && task.epilogue.program.size) return false;
  if (gate_of(task) == Gate::kSaved && s.is_tensor()) return false;
  if (task.recomputes())
    return task.geometry.pads_with_zeros() && s.is_line && s.stride == 1 && s.job == Job::kBoth &&
           !task.toward_output;
  return s.stride == 1 || s.spreads() != task.toward_output;
}

// The scalar kernel with the longest strip whose values stay in registers.
std::optional<Stencil> by_rule(const Task& task, Job job) {
  const Axis* a = task.geometry.axes;
  if (a[2].kernel > kMostColumns || a[2].stride > kMostStride || task.geometry.taps() > kMostValues)
    return {};
  Stencil s{int(a[0].kernel), int(a[1].kernel), int(a[2].kernel), int(a[2].stride), job};
  s.gate = gate_of(task), s.is_line = is_line(task.geometry);
  const int longest = s.is_line ? kLineStrip / s.stride : s.stride > 1 ? kStridedStrip : kStrip;
  // Two kernels with long strips beat one with short ones, but with a stride there is no choice.
  const int shortest = job == Job::kBoth && s.stride == 1 ? longest : 2;
  for (s.strip = longest; s.strip >= shortest; --s.strip) {
    const int each_job = s.taps() + s.ages() * s.result_rows() * s.results();
    const int values = s.word_bytes() / size_of(task.dtype) *
                       ((s.gathers() + s.correlates()) * each_job + s.sources());
    s.blocks = std::clamp(kRegistersPerBlockThread / (values + kOtherRegisters), 2, kMostBlocks);
    if (values <= kMostValues && s.partners() <= kMostCursorColumns) return s;
  }
  return {};
}

}  // namespace

std::vector<Stencil> stencils_for(const Task& task) {
  const Geometry& g = task.geometry;
  std::vector<Stencil> all;
  bool is_swept = false;
  for (Stencil s : kSwept) {
    s.is_line = s.rows == 1 || s.cuts_line;
    if (!has_window(s, g) || !takes_channels(s, task)) continue;
    is_swept = true;
    if (does_job(s, task)) all.push_back(s);
  }
  for (Job job : {Job::kGather, Job::kCorrelate, Job::kBoth}) {
    const std::optional<Stencil> s = is_swept ? std::nullopt : by_rule(task, job);
    if (s && has_window(*s, g) && takes_channels(*s, task) && does_job(*s, task)) all.push_back(*s);
  }
  auto dilation = [](const Axis& a) { return a.kernel > 1 ? int(a.dilation) : 1; };
  for (Stencil& s : all) {
    s.dtype = task.dtype, s.gate = gate_of(task), s.scales = bool(task.epilogue.scale);
    s.row_dilation = dilation(g.axes[1]), s.column_dilation = dilation(g.axes[2]);
    for (int i = s.is_line ? 2 : 0; i < kMaxRank; ++i) {  // A line's steps are not rows.
      const bool is_of_source = task.toward_output || g.axes[i].is_invertible();
      (is_of_source ? s.source_modes : s.partner_modes)[i] = int(g.axes[i].mode);
    }
    s.neighbours = task.neighbour_stages();
    if ((s.neighbours || !g.pads_with_zeros()) && s.blocks > 2) --s.blocks;  // for their registers
  }
  return all;
}

}  // namespace jaxconv::conv::depthwise::streamed
