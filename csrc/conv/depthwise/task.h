// What one launch of a depthwise kernel does. Host and device code.
//
// Every pass slides the taps over a *source* to reach positions of a *destination*. It may
// *gather* (sum the taps into a result there), and it may *correlate* (sum, for each tap, the
// source times a *partner* that lies on the destination). Going backward the source is dy, the
// result dx and the partner x, so both gradients come from one read of dy.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv::depthwise {

struct Task {
  Geometry geometry;
  DType dtype;
  int64_t batch;
  bool toward_output;  // The source is on the geometry's input side.
  bool gathers;
  const void *source, *partner;
  void* result;
  Parameter kernel, kernel_gradient;  // It correlates if there is a gradient.

  // Going forward, these apply to the result. Going backward, if `gated`, the source is first
  // multiplied by the activation's derivative, and summed into the bias's gradient.
  Parameter bias, bias_gradient;
  Activation activation = Activation::kNone;
  bool gated = false;
  const void* saved = nullptr;  // ReLU's output; other activations are recomputed from the partner

  JAXCONV_INLINE bool recomputes() const {
    return gated && activation != Activation::kNone && activation != Activation::kRelu;
  }
  JAXCONV_INLINE bool has_partner() const { return bool(kernel_gradient) || recomputes(); }

  // Why neither kernel takes it; empty if one may.
  std::string refusal() const;
  // The most samples in a row that share an instance of every parameter.
  int64_t samples_per_segment() const;
  int64_t input_bytes() const { return batch * geometry.input_size() * size_of(dtype); }
  int64_t partial_sum_bytes(int64_t rows) const;
};

// Where a kernel writes its rows of sums: the gradients themselves, or float32 partial sums.
struct SumTargets {
  Parameter kernel, bias;
};

// Calls `launch`, whose kernel writes `rows` rows of sums for each gradient, and adds those up.
void summing(const Task& task, int64_t rows, Workspace workspace, const Context& context,
             const std::function<void(const SumTargets&)>& launch);

}  // namespace jaxconv::conv::depthwise
