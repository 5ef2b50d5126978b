// What one launch of a depthwise kernel does.
#pragma once

#include "conv/depthwise/operands.h"
#include "conv/engine.h"

namespace jaxconv::conv::depthwise {

struct Task : Operands {
  Geometry geometry;
  DType dtype;
  int64_t batch;
  bool toward_output;  // The source is on the geometry's input side.

  // Why no kernel takes it; empty if one may.
  std::string refusal() const;
  // The most samples in a row that share an instance of every parameter.
  int64_t samples_per_segment() const;
  int64_t input_bytes() const { return batch * geometry.input_size() * size_of(dtype); }
  // With both gradients, it has the stages of the dx pass and of the dw pass.
  int neighbour_stages() const {
    return neighbours.stages() | Neighbours::kPrologue * (neighbours.prologue && kernel_gradient);
  }
  int64_t neighbour_floats() const { return neighbours.partial_floats() * geometry.in_channels; }
  int64_t partial_sum_bytes(int64_t rows) const;
};

// Calls `launch`, whose kernel writes `rows` rows of sums for each gradient, and adds those up.
void summing(const Task& task, int64_t rows, Workspace workspace, const Context& context,
             const std::function<void(const SumTargets&)>& launch);

}  // namespace jaxconv::conv::depthwise
