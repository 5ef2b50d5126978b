// What the planner decides while a call is traced, since JAX has to differentiate a rewrite and
// save its result. It needs no device.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Form {
  std::string rewrite;     // its name in jaxconv/_conv/rewrites.py, or empty
  Shape blocks;            // for space to depth: the positions of each axis that become channels,
  int64_t spare_channels;  // and the zeros behind them, or behind a group's input channels
  int64_t spare_outputs;   // behind a group's output channels
  // If there is no rewrite:
  KernelLayout layout;
  bool planar;
  bool is_matrix_product;  // It is left to XLA as one, which reads the kernel as it lies.
  bool beats_adding;       // It adds a residual sooner than a pass would, even if w must be copied.
  // Of "y", "dx" and "dw", those that are likely to get an engine that takes a float32 kernel.
  std::vector<std::string> rounding_passes;
  bool takes_expression;  // An engine that is likely to get it can run one in its own kernel.
  bool gathers_padding;   // that is not zeros, which is sooner than copying x
};

// `pass` is the forward one, with the instances of the kernel's gradient. Its padding may be
// negative. Its geometry is planar if the caller has channels first and no epilogue, and has the
// layout of the caller's kernel.
Form form_for(Pass pass, Destination destination);

// Of such a pass on a GPU, on the engine that is cheapest.
double cost(Pass pass);

// Whether y runs in FP8, or going backward dx. Here the geometry has the form's layout of the data.
bool takes_fp8(Pass pass, bool is_backward, Platform platform);

// If so, the call is left to XLA as a matrix product.
bool is_bound_by_kernel(const Pass& pass, Destination destination);

}  // namespace jaxconv::conv
