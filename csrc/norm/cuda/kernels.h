#pragma once

#include "norm/cuda/tiling.h"

namespace jaxconv::norm {

struct Launch {
  Problem problem;
  Tiling tiling;
  double2* mailbox;
  float *scale_sums, *bias_sums, *input_bias_sums;  // [partial_rows][channels], or null
};

void launch_forward(const Launch& launch, const Context& context);
void launch_backward(const Launch& launch, const Context& context);

// Runs all of a problem's kernels with the given tiling.
void run_tiled(const Problem& problem, const Tiling& tiling, Workspace workspace,
               const Context& context);

}  // namespace jaxconv::norm
