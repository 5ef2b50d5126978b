#include "conv/depthwise/task.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "device/cuda/partial_sums.h"

namespace jaxconv::conv::depthwise {

// Where each row is a whole instance, blocks write the gradient itself.
static bool needs_partial_sums(const Parameter& gradient, int64_t rows) {
  return gradient && rows > gradient.instances;
}

std::string Task::refusal() const {
  constexpr int64_t kMostIndex = 1 << 30;
  if (!geometry.is_depthwise()) return "takes one channel per group";
  if (dtype == DType::kFloat64) return "does not take float64";
  const int64_t positions =
      std::max({geometry.input_positions(), geometry.output_positions(), geometry.taps()});
  if (positions * geometry.in_channels > INT_MAX) return "a sample is too large";
  int64_t padded = 1;
  for (const Axis& a : geometry.axes) {
    padded *= lesser(a.pad_low + a.input + a.pad_high, kMostIndex + 1);
    if (padded > kMostIndex) return "a sample is too large";
  }
  return "";
}

int64_t Task::samples_per_segment() const {
  int64_t samples = neighbours.samples_sharing(epilogue.samples_sharing(batch));
  for (const Parameter& p : {kernel, kernel_gradient, bias_gradient})
    samples = p.shared_by(samples);
  return samples;
}

int64_t Task::partial_sum_bytes(int64_t rows) const {
  int64_t floats = rows * neighbour_floats();
  for (const Parameter& gradient : {kernel_gradient, bias_gradient}) {
    if (needs_partial_sums(gradient, rows)) floats += rows * gradient.size;
  }
  return floats * sizeof(float);
}

void summing(const Task& task, int64_t rows, Workspace workspace, const Context& context,
             const std::function<void(const SumTargets&)>& launch) {
  float* unused = reinterpret_cast<float*>(workspace.take(task.partial_sum_bytes(rows)));
  float* const of_neighbours = std::exchange(unused, unused + rows * task.neighbour_floats());
  auto sums_for = [&](const Parameter& gradient) -> cuda::PartialSums {
    if (!needs_partial_sums(gradient, rows)) return {};
    return {std::exchange(unused, unused + rows * gradient.size), rows, gradient};
  };
  auto target = [](const cuda::PartialSums& sums, const Parameter& gradient) {
    return sums.gradient ? Parameter{sums.data, DType::kFloat32} : gradient;
  };
  const auto kernel = sums_for(task.kernel_gradient), bias = sums_for(task.bias_gradient);
  launch({target(kernel, task.kernel_gradient), target(bias, task.bias_gradient), of_neighbours});
  cuda::finish_sums({kernel, bias, {of_neighbours, rows, task.neighbours.sums}}, context);
  if (const Parameter& moments = task.neighbours.moments)
    cuda::finish_moments(of_neighbours, rows, moments, context);
}

}  // namespace jaxconv::conv::depthwise
