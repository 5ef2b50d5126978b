// Max and average pooling of [batch][positions][channels], and their gradients.
#pragma once

#include "conv/geometry.h"
#include "runtime/target.h"

namespace jaxconv::pool {

enum class Reduction {
  kMax,
  kSum,
  kMean,       // of the taps that lie inside the input
  kSharedMax,  // Equal taps share its gradient.
};

struct Problem {
  bool backward;
  DType dtype;
  Reduction reduction;
  double factor;  // of a sum or a mean
  int64_t batch;
  conv::Geometry geometry;  // depthwise, and not dilated

  const void* source;  // x or dy
  void* target;        // y or dx
  // The tap that gave each maximum, or a bit for each that shares it: an optional result, or the
  // backward pass's operand.
  void* choice;

  bool is_max() const { return reduction == Reduction::kMax || reduction == Reduction::kSharedMax; }

  // The channels that move as one access.
  int vector() const {
    const int widest = 16 / size_of(dtype);
    return geometry.in_channels % widest ? 1 : widest;
  }
  int64_t columns() const { return geometry.in_channels / vector(); }
  int64_t input_vectors() const { return batch * geometry.input_positions() * columns(); }
  int64_t output_vectors() const { return batch * geometry.output_positions() * columns(); }
};

// Checks all that memory safety depends on, but for what `refusal` does.
Problem parse_problem(const Call& call, bool backward);

// Why the kernels do not take it; empty if they do.
std::string refusal(const Problem& problem, Platform platform);

void run_on_cpu(const Problem& problem, const Context& context);
void run_on_cuda(const Problem& problem, const Context& context);

}  // namespace jaxconv::pool
