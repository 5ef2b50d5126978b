// All that the batch-norm kernel is compiled for, and what is left for run time. Host and device
// code.
#pragma once

#include "norm/problem.h"

namespace jaxconv::norm::batch {

inline constexpr int kThreads = 512;

// Every field is as large as an int.
struct Shape {
  DType dtype, result_dtype;
  int is_backward;
  int vector;  // columns of an access
  int span;    // columns of a channel
  int has_residual, residual_is_y, has_dskip, wants_dx, wants_dresidual;
  int summed_pairs, summed_input_pairs;  // of the coefficients
  int sums_dx;                           // for the input's bias

  // Of exchanging sums. The forward pass may need a second; see norm/shift.h.
  JAXCONV_INLINE constexpr int rounds() const {
    return is_backward ? 1 + summed_pairs + summed_input_pairs + sums_dx : 2;
  }
  // A pair of sums for each column of each thread, or a keeper's four coefficients.
  JAXCONV_INLINE constexpr int table_bytes() const { return kThreads * greater(vector, 2) * 8; }
  JAXCONV_INLINE constexpr int x_bytes() const { return vector * size_of(dtype); }
  // Of one row of each thread, in shared memory.
  JAXCONV_INLINE constexpr int step_bytes() const {
    return kThreads * (x_bytes() + is_backward * vector * size_of(result_dtype));
  }
};

// x is a matrix of positions by channels. With channels first, it has a row for each sample, and a
// channel *spans* a column for each position. A block takes a *slab* of whole channels, whose
// *parts* take turns at the rows. So the whole GPU moves along the matrix together, and DRAM sees
// whole rows however narrow a slab is.
struct Layout {
  int slabs, parts;
  int vectors, lanes;  // threads across a slab, and along its rows
  int steps;           // rows of each thread
  int held;            // of those, the first so many stay in shared memory
};

struct Launch {
  Problem problem;
  void* mailbox;  // [round][part][channel] pairs of floats, with all bits set until posted
  Root<float> root;
  int rows, channels;
  Layout layout;
};

}  // namespace jaxconv::norm::batch
