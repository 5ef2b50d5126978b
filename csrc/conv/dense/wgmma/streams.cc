// Sorts a pass's taps into phases and views, and lays its positions end to end.
#include <algorithm>
#include <map>

#include "conv/dense/wgmma/cut.h"

namespace jaxconv::conv::wgmma {
namespace {

// A box's halo may have this many rows. Along an axis that would pass it, taps get views of their
// own.
constexpr int kMostHalo = 320;

// The taps of one axis that share a view.
struct Run {
  int origin;
  std::vector<std::pair<int, int>>
      taps;  // the distance from the first in the stream, and the index
};
using AxisPhases = std::vector<std::vector<Run>>;

// The taps of a run are at most `span` apart. Gathering leaves out those that meet only zeros.
AxisPhases sort_axis(const Axis& a, Writes writes, int span) {
  const bool transposed = writes == Writes::kInput;
  AxisPhases phases(transposed ? a.stride : 1);
  const int step = transposed ? 1 : int(a.stride);
  for (int phase = 0; phase < int(phases.size()); ++phase) {
    std::map<std::pair<int, int>, int> sorted;  // by the source's remainder, and then its position
    for (int tap = 0; tap < a.kernel; ++tap) {
      const int scaled = int(phase - a.source(0, tap));
      if ((transposed && scaled % a.stride) || (writes != Writes::kKernel && a.is_dead(tap)))
        continue;
      const int source = transposed ? int(scaled / a.stride) : -scaled;
      sorted[{source - floor_div(source, step) * step, source}] = tap;
    }
    std::vector<Run>& runs = phases[phase];
    for (const auto& [place, tap] : sorted) {
      const int distance = runs.empty() ? -1 : place.second - runs.back().origin;
      if (distance < 0 || distance % step || distance / step > span) runs.push_back({place.second});
      runs.back().taps.emplace_back((place.second - runs.back().origin) / step, tap);
    }
  }
  return phases;
}

int reach_of(const AxisPhases& phases) {
  int reach = 0;
  for (const auto& runs : phases) {
    for (const Run& run : runs) reach = greater(reach, run.taps.back().first);
  }
  return reach;
}

// Of so many units and their halo. Its end may be the next one's start, where both are zeros.
int period_of(const AxisPhases& phases, int units, int step, int extent, int mode) {
  if (mode != kZeros) return units + reach_of(phases);
  int period = units;
  for (const auto& runs : phases) {
    for (const Run& run : runs) {
      const int read = units + run.taps.back().first;
      const int leading = greater(-floor_div(run.origin, step), 0),
                filled = -floor_div(run.origin - extent, step);
      period = std::max({period, lesser(filled, read), read - leading});
    }
  }
  return period;
}

Layout bare_layout(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const int inputs = int(g.group_inputs()), outputs = int(g.group_outputs());
  const KernelPitches pitches = g.pitches();
  Layout l{pass.dtype,          pass.kernel_dtype(),         pass.epilogue.stages(),
           int(pass.instances), int(pass.samples_per_run()), int(g.groups)};
  for (int i = 0; i < kAxes; ++i) {
    l.source.steps[i] = int(g.axes[i].stride), l.source.extents[i] = int(g.axes[i].input);
    l.target.steps[i] = 1, l.target.extents[i] = int(g.axes[i].output);
    l.modes[i] = int(g.axes[i].mode), l.repeats[i] = int(g.axes[i].repeats);
  }
  l.source.channels = inputs, l.target.channels = outputs;
  if (g.head) l.join_head = int(g.join_head()), l.join_period = int(g.join_period());
  l.source_pitch = int(pitches.input), l.target_pitch = int(pitches.output);
  l.group_pitch = outputs * l.target_pitch, l.tap_pitch = int(std::abs(pitches.tap));
  l.kernel_size = int(g.kernel_size());
  l.is_fp8 = pass.in_fp8(), l.parts = l.stretches = 1;
  l.runs = int(pass.runs_per_instance());
  l.neighbours = pass.neighbours.stages(), l.partial_floats = pass.neighbours.partial_floats();
  if (pass.writes == Writes::kInput)
    std::swap(l.source, l.target), std::swap(l.source_pitch, l.target_pitch);
  return l;
}

void list_taps(Stream& s, const Geometry& g, const AxisPhases (&axes)[kAxes]) {
  Layout& l = s.layout;
  l.phases = int(axes[0].size() * axes[1].size() * axes[2].size());
  for (int number = 0; number < l.phases; ++number) {
    const int across = int(axes[2].size()), down = int(axes[1].size());
    Phase phase{{number / across / down, number / across % down, number % across},
                int(s.views.size()),
                0,
                int(s.taps.size())};
    auto add_tap = [&](int offset, int64_t index) {
      if (index >= 0 && g.pitches().tap < 0) index = g.taps() - 1 - index;
      s.taps.push_back({number, int(s.views.size()) - 1, offset, int(index)});
      ++s.views.back().taps, ++phase.taps, l.halo_rows = greater(l.halo_rows, offset);
    };
    auto add_view = [&](int plane, int line, int column) {
      s.views.push_back({{plane, line, column}, int(s.taps.size())}), ++phase.views;
    };
    for (const Run& plane : axes[0][phase.origin[0]]) {
      for (const Run& lines : axes[1][phase.origin[1]]) {
        for (const Run& columns : axes[2][phase.origin[2]]) {
          add_view(plane.origin, lines.origin, columns.origin);
          for (const auto& [line, y] : lines.taps) {
            for (const auto& [column, x] : columns.taps)
              add_tap(line * l.columns + column,
                      (plane.taps[0].second * g.axes[1].kernel + y) * g.axes[2].kernel + x);
          }
        }
      }
    }
    if (!phase.views) add_view(2 * l.source.extents[0], 0, 0), add_tap(0, -1);
    s.phases.push_back(phase);
  }
  l.views = int(s.views.size()), l.taps = int(s.taps.size());
}

}  // namespace

std::vector<Stream> streams_for(const Pass& pass) {
  const Geometry& g = pass.geometry;
  const Layout bare = bare_layout(pass);
  int units[kAxes];
  for (int i = 0; i < kAxes; ++i) units[i] = ceil_div(bare.target.extents[i], bare.target.steps[i]);
  auto sorted = [&](int axis, int span) { return sort_axis(g.axes[axis], pass.writes, span); };
  auto period = [&](const AxisPhases& phases, int i) {
    return period_of(phases, units[i], bare.source.steps[i], bare.source.extents[i], bare.modes[i]);
  };

  std::vector<Stream> all;
  auto add = [&](const AxisPhases(&axes)[kAxes], int strip_columns, bool lines_are_groups) {
    Stream s{bare};
    Layout& l = s.layout;
    l.planes = units[0], l.lines = period(axes[1], 1);
    l.strip_columns = strip_columns, l.strips = ceil_div(units[2], strip_columns);
    l.columns =
        l.strips == 1 && !lines_are_groups ? period(axes[2], 2) : strip_columns + reach_of(axes[2]);
    l.group_rows = lines_are_groups ? l.columns : kGroupColumns;
    s.length =
        (int64_t(l.samples) * l.planes * l.strips * l.lines - l.lines + units[1] - 1) * l.columns +
        strip_columns;
    if (int64_t(reach_of(axes[1])) * l.columns > kMostHalo || s.length > INT_MAX / 2) return;
    list_taps(s, g, axes);
    all.push_back(std::move(s));
  };
  for (const auto& [lines, columns] : {std::pair{kMostHalo, kMostHalo}, {0, kMostHalo}, {0, 0}}) {
    const AxisPhases axes[kAxes] = {sorted(0, 0), sorted(1, lines), sorted(2, columns)};
    const bool has_lines = reach_of(axes[1]), has_columns = reach_of(axes[2]);
    if ((lines && !has_lines) || (!lines && columns && !has_columns)) continue;
    add(axes, units[2], false);
    if (has_columns && (has_lines || units[2] < kMostHalo)) add(axes, kGroupColumns, true);
    for (int width : {32, 64}) {
      if (has_lines && units[2] > width)
        add(axes, ceil_div(units[2], ceil_div(units[2], width)), false);
    }
  }
  return all;
}

}  // namespace jaxconv::conv::wgmma
