// The kernel sizes that are streamed, and what follows from each at compile time.
#pragma once

#include <iterator>

#include "common/arithmetic.h"

namespace jaxconv::conv::depthwise::streamed {

inline constexpr int kThreads = 128;
inline constexpr int kWordBytes = 4;  // A thread has one float32 channel, or two of 16 bits.

enum class Job { kGather, kCorrelate, kBoth };

// A *unit* is one position on the convolution's output side, along an axis. The stride applies to
// rows and columns. A *line* has one row of taps, and is for tensors with one row.
struct Stencil {
  int planes, rows, columns, stride;
  Job job;
  int strip;   // units across that a thread keeps in registers
  int blocks;  // per multiprocessor, which those registers allow

  constexpr int taps() const { return planes * rows * columns; }
  constexpr bool is_line() const { return rows == 1; }
  constexpr bool gathers() const { return job != Job::kCorrelate; }
  constexpr bool correlates() const { return job != Job::kGather; }
  // Whether it can recompute an activation's input, which needs a halo around the partner.
  constexpr bool gates() const { return is_line() && job == Job::kBoth; }

  // With a stride, the stencil that correlates goes from the output side to the input side.
  constexpr bool spreads() const { return stride > 1 && correlates(); }
  // Positions per unit.
  constexpr int source_step() const { return spreads() ? 1 : stride; }
  constexpr int result_step() const { return spreads() ? stride : 1; }

  // The steps down that a row of results takes to complete.
  constexpr int ages() const { return ceil_div(rows, stride); }

  // Columns of a strip.
  constexpr int results() const { return strip * result_step(); }
  constexpr int halo() const { return gates() ? columns - 1 : 0; }
  constexpr int partners() const { return results() + 2 * halo(); }
  constexpr int sources() const {
    return spreads() ? strip + ceil_div(columns, stride) - 1 : (strip - 1) * stride + columns;
  }

  // Words that a thread reads in a step.
  constexpr int source_words() const { return planes * source_step() * sources(); }
  constexpr int step_words() const {
    return source_words() + (correlates() ? result_step() * partners() : 0);
  }

  // Steps in a thread's queue. Copies pass through L1, so the queues must leave it some room.
  constexpr int depth() const {
    constexpr int kQueueBytes = 144 * 1024, kDeepest = 5;
    return lesser(greater(kQueueBytes / (blocks * kThreads * step_words() * kWordBytes), 2),
                  kDeepest);
  }
};

// Each costs about two seconds of build time. Strips of 7 divide the usual sides of feature maps.
// Where weights and their gradient's sums do not fit in registers together, jobs are separate.
inline constexpr Stencil kStencils[] = {
    {1, 3, 3, 1, Job::kGather, 7, 5},   {1, 3, 3, 1, Job::kBoth, 7, 3},
    {1, 3, 3, 2, Job::kGather, 4, 5},   {1, 3, 3, 2, Job::kBoth, 2, 4},
    {1, 5, 5, 1, Job::kGather, 7, 3},   {1, 5, 5, 1, Job::kBoth, 4, 2},
    {1, 5, 5, 2, Job::kGather, 4, 3},   {1, 5, 5, 2, Job::kBoth, 2, 2},
    {1, 7, 7, 1, Job::kGather, 7, 2},   {1, 7, 7, 1, Job::kCorrelate, 7, 2},
    {3, 3, 3, 1, Job::kGather, 7, 3},   {3, 3, 3, 1, Job::kBoth, 7, 2},
    {1, 1, 3, 1, Job::kGather, 8, 6},   {1, 1, 3, 1, Job::kBoth, 8, 4},
    {1, 1, 4, 1, Job::kGather, 8, 6},   {1, 1, 4, 1, Job::kBoth, 8, 4},
    {1, 1, 31, 1, Job::kGather, 16, 3}, {1, 1, 31, 1, Job::kCorrelate, 16, 2},
};
inline constexpr int kStencilCount = std::size(kStencils);

}  // namespace jaxconv::conv::depthwise::streamed
