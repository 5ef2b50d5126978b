// How a streamed task is shared among threads. Host code: it needs no device.
//
// A thread copies one word of channels in one strip of one plane, and walks down the rows. The rows
// of all samples form one stream, with just enough empty rows between samples to serve as both
// their paddings, so the stream can be cut into equal *parts* whatever the batch. A line's stream
// runs along its strips instead.
#pragma once

#include <optional>

#include "conv/depthwise/streamed/stencil.h"
#include "conv/depthwise/task.h"
#include "device/cuda/device.h"
#include "device/divisor.h"

namespace jaxconv::conv::depthwise::streamed {

// The tensors on one side of the convolution.
struct Side {
  int first[kMaxRank];  // where unit 0 starts, which may be outside
  int extent[kMaxRank];
  int64_t sample_bytes, plane_bytes, row_bytes;
  int64_t step_bytes, wrap_bytes;  // to the next step: within a sample, and from its last
};

struct Schedule {
  int stencil;   // an index into kStencils
  bool flipped;  // the input gradient of an unstrided conv is that conv with its taps reversed
  Side source, result;
  int element_bytes, pixel_bytes, words;
  int taps, tap_columns;
  Divisor period;  // steps per sample

  // The threads of a slab and a segment, from the fastest axis on.
  Divisor lanes, strips, planes;
  int parts, part_steps;

  // The grid, likewise. A segment is a run of samples with one instance of every parameter.
  Divisor slabs, tap_planes, segment_blocks;
  int segments, segment_samples, segment_steps;
  int shared_bytes;

  // Where the kernel's array has a tap, if its planes have `rows`. Negative if it has none there.
  JAXCONV_INLINE int stored_tap(int rows, int plane, int row, int column) const {
    const int tap = (plane * rows + row) * tap_columns + column;
    if (column < 0 || column >= tap_columns || tap >= taps) return -1;
    return flipped ? taps - 1 - tap : tap;
  }

  cuda::Grid grid() const { return {blocks(), kStencils[stencil].threads(), shared_bytes}; }
  int64_t blocks() const { return slabs.value * tap_planes.value * rows_of_sums(); }
  int64_t rows_of_sums() const { return int64_t(segment_blocks.value) * segments; }
};

// Choices that a sweep may force. Zero leaves each to the rules.
struct Overrides {
  int first_stencil = 0, most_lanes = 0, waves = 0;
};

// Empty if a stencil takes the task.
std::string refusal(const Task& task);

// Empty if the workspace is too small.
std::optional<Schedule> choose_schedule(const Task& task, const cuda::Device& device,
                                        int64_t workspace_bytes, const Overrides& overrides = {});

}  // namespace jaxconv::conv::depthwise::streamed
