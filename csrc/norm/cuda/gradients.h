// The partial sums of a problem's parameter gradients, on the host.
#pragma once

#include <utility>

#include "device/cuda/partial_sums.h"
#include "norm/problem.h"

namespace jaxconv::norm {

// Calls `launch(sums)`, whose kernel writes so many rows of `memory` for each wanted gradient, and
// adds those up.
template <class Launch>
void summing(const Problem& p, void* memory, int64_t rows, const Context& context,
             Launch&& launch) {
  float* unused = static_cast<float*>(memory);
  GradientSums sums{};
  std::vector<cuda::PartialSums> all;
  for (int i = 0; i < kGradients; ++i) {
    if (!p.gradient(i)) continue;
    sums.rows[i] = std::exchange(unused, unused + rows * p.channels);
    all.push_back({sums.rows[i], rows, p.gradient(i)});
  }
  launch(sums);
  cuda::finish_sums(all, context);
}

}  // namespace jaxconv::norm
