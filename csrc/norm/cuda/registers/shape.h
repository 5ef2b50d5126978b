// All that the register kernel is compiled for, and what is left for run time. Host and device
// code.
#pragma once

#include "norm/problem.h"

namespace jaxconv::norm::registers {

inline constexpr int kThreads = 256;

// Every field is as large as an int.
struct Shape {
  DType dtype, result_dtype;
  int is_backward, channels_last, takes_no_mean;
  int positions, group_channels, groups;
  int vector;                         // elements of an access, along the innermost axis
  int position_lanes, channel_lanes;  // of a subblock; powers of two
  DType scale, bias, input_bias;      // kByte for one that is absent
  int has_residual, residual_is_y, has_dskip;
  int wants_dx, wants_dresidual, wanted_gradients;
  int parts_per_row;  // whose gradients' sums a block adds up

  JAXCONV_INLINE constexpr int lanes() const { return position_lanes * channel_lanes; }
  JAXCONV_INLINE constexpr int vector_channels() const { return channels_last ? vector : 1; }
  JAXCONV_INLINE constexpr int vector_positions() const { return channels_last ? 1 : vector; }
  // A thread has a vector for each pair of these.
  JAXCONV_INLINE constexpr int channel_slots() const {
    return ceil_div(group_channels, channel_lanes * vector_channels());
  }
  JAXCONV_INLINE constexpr int position_slots() const {
    return ceil_div(positions, position_lanes * vector_positions());
  }
};

// The samples of a *segment* share all parameters and gradients. Its parts take turns at them.
struct Launch {
  Problem problem;
  GradientSums sums;  // [segment][part / parts_per_row][channel]
  Root<float> root;
  int segments, segment_samples, parts;
};

}  // namespace jaxconv::norm::registers
