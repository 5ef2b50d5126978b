// What a depthwise kernel reads and writes. Host and device code, also at run time.
//
// Every pass slides the taps over a *source* to reach positions of a *destination*. It may
// *gather* (sum the taps into a result there), and it may *correlate* (sum, for each tap, the
// source times a *partner* that lies on the destination). Going backward the source is dy, the
// result dx and the partner x, so both gradients come from one read of dy.
#pragma once

#include "conv/neighbours.h"

namespace jaxconv::conv::depthwise {

struct Operands {
  bool gathers;
  const void *source, *partner;
  void* result;
  Parameter kernel, kernel_gradient;  // It correlates if there is a gradient.

  // Going forward, the epilogue applies to the result. Going backward, if `gated`, the source is
  // first multiplied by the activation's derivative, and summed into the bias's gradient.
  Epilogue epilogue;
  Parameter bias_gradient;
  bool gated = false;
  // If so, the result is dz: the gradient of the activation's input, for its own gradient `dy`.
  bool differentiates = false;
  const void* dy = nullptr;
  // The prologue applies to x, be that the source or the partner.
  Neighbours neighbours = {};

  // The activation's input comes from the partner, unless it is saved or ReLU's output is.
  JAXCONV_INLINE bool recomputes() const {
    return gated && epilogue.activates() && !epilogue.preactivation;
  }
  JAXCONV_INLINE bool has_partner() const {
    return bool(kernel_gradient) || recomputes() || neighbours.x;
  }
};

// Where a kernel writes its rows of sums: the gradients themselves, or float32 partial sums.
struct SumTargets {
  Parameter kernel, bias;
  float* neighbours;  // These are always partial.
};

}  // namespace jaxconv::conv::depthwise
