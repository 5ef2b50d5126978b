// How a streamed task is shared among threads. Host and device code.
//
// A thread copies one word of channels in one strip of one plane, and walks down the rows. The rows
// of all samples form one stream, with just enough empty rows between samples to serve as both
// their paddings, so the stream can be cut into equal *parts* whatever the batch. Padding that is
// not zeros is not shared. A line's stream runs along its strips instead.
#pragma once

#include "conv/depthwise/operands.h"
#include "conv/depthwise/streamed/stencil.h"
#include "device/divisor.h"

namespace jaxconv::conv::depthwise::streamed {

// The tensors on one side of the convolution.
struct Side {
  int first[3];  // by planes, rows and columns: where unit 0 starts, which may be outside
  int extent[3];
  int low[3], high[3];  // So much of the padding is read from the tensor.
  int64_t sample_bytes, plane_bytes, row_bytes;
  int64_t step_bytes, wrap_bytes;  // to the next step: within a sample, and from its last
};

struct Schedule {
  Stencil stencil;
  bool flipped;  // the input gradient of an unstrided conv is that conv with its taps reversed
  Side source, result;
  int element_bytes, pixel_bytes, words;
  int taps, tap_columns;
  Divisor period;  // steps per sample

  // The threads of a slab and a segment, from the fastest axis on. Strips and planes count each
  // of a dilation's interleaved maps.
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

  int64_t blocks() const { return slabs.value * tap_planes.value * rows_of_sums(); }
  int64_t rows_of_sums() const { return int64_t(segment_blocks.value) * segments; }
};

// A kernel's argument.
struct Launch {
  Operands task;
  Schedule schedule;
  SumTargets sums;
};

}  // namespace jaxconv::conv::depthwise::streamed
