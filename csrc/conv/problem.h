// y = activation(conv(x, w) + bias + residual), and its gradients. The residual's is left to XLA.
// A forward call may also have an offset and a scale, as in device/stages.h.
#pragma once

#include <array>

#include "conv/geometry.h"
#include "conv/neighbours.h"

namespace jaxconv::conv {

// Whether y or dx multiplies in FP8. While a call is traced, that may be left to the planner.
enum class Fp8 { kNever, kIfFaster, kIfWide, kAlways };

struct Numerics {
  bool tf32;           // float32 products may round to TF32
  bool deterministic;  // the same bits from run to run
  bool autotune;       // timing may choose among plans
  Fp8 fp8;

  bool tunes() const { return autotune && !deterministic; }
};

struct Problem {
  bool backward;
  // If so, y is the input gradient of `geometry`: x lies on its output side and y on its input
  // side.
  bool transposed;
  Geometry geometry;
  DType dtype;
  int64_t batch;
  Numerics numerics;
  Epilogue epilogue;
  Neighbours neighbours, dx_neighbours;  // of the pass that reads x, and of the one that writes dx

  const void *x, *head, *dy;
  void* y;
  Tensor dx;
  Parameter w, dw, dbias, dcoefficients[kMaxCoefficients];

  std::array<Parameter, 1 + kMaxCoefficients> epilogue_gradients() const {
    return {dbias, dcoefficients[0], dcoefficients[1], dcoefficients[2], dcoefficients[3]};
  }
  // Of those, the wanted ones.
  int epilogue_gradient_count() const {
    int count = 0;
    for (const Parameter& gradient : epilogue_gradients()) count += bool(gradient);
    return count;
  }

  JAXCONV_INLINE int64_t y_positions() const {
    return transposed ? geometry.input_positions() : geometry.output_positions();
  }
  JAXCONV_INLINE int64_t y_channels() const {
    return transposed ? geometry.in_channels : geometry.out_channels;
  }
  // Behind an activation, the backward pass may keep dz at the front of its workspace.
  int64_t dz_bytes_per_sample() const {
    return backward && epilogue.activates() ? y_positions() * y_channels() * size_of(dtype) : 0;
  }

  // Whether the pass that writes dw is asked for the bias's gradient too, since it reads all of dy.
  // Float32 would have been rounded by then.
  bool sums_bias_with_dw() const {
    return dw.instances == 1 && dbias.instances == 1 && !epilogue.activates() && !transposed &&
           size_of(dtype) == 2 && !geometry.is_depthwise();
  }

  bool recomputes_activation() const {
    return backward && epilogue.activates() && !epilogue.preactivation;
  }
};

// Checks all that memory safety depends on.
Problem parse_problem(const Call& call, bool backward);

// A few lines of JAX that make the same call.
std::string reproduction(const Problem& problem);

}  // namespace jaxconv::conv
