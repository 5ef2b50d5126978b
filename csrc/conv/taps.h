// Which taps of an axis reach a position, and from where. Strides never insert zeros.
#pragma once

#include "conv/problem.h"

namespace jaxconv::conv {

// Both the taps and their sources are evenly spaced. Sources ascend.
struct Taps {
  int64_t count, first_tap, tap_step, first_source, source_step;

  JAXCONV_INLINE int64_t tap(int64_t i) const { return first_tap + i * tap_step; }
  JAXCONV_INLINE int64_t source(int64_t i) const { return first_source + i * source_step; }

  // Only those with a source in [-slack, extent).
  JAXCONV_INLINE Taps within(int64_t extent, int64_t slack = 0) const {
    const int64_t begin = greater(-floor_div(first_source + slack, source_step), 0);
    const int64_t end = lesser(floor_div(extent - 1 - first_source, source_step) + 1, count);
    return {greater(end - begin, 0), tap(begin), tap_step, source(begin), source_step};
  }
};

// For an output position if `forward`, whose sources are inputs; else the other way round.
JAXCONV_INLINE Taps taps_at(const Axis& axis, bool forward, int64_t position) {
  if (forward) return {axis.kernel, 0, 1, axis.source(position, 0), axis.dilation};
  int64_t period = 1;  // of the taps that land on a multiple of the stride
  while (period * axis.dilation % axis.stride && period < axis.kernel) ++period;
  for (int64_t tap = axis.kernel - 1; tap >= greater(axis.kernel - period, 0); --tap) {
    const int64_t scaled = position - axis.source(0, tap);
    if (scaled % axis.stride) continue;
    return {tap / period + 1, tap, -period, scaled / axis.stride,
            greater(period * axis.dilation / axis.stride, 1)};
  }
  return {0, 0, 1, 0, 1};
}

}  // namespace jaxconv::conv
