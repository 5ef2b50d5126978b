// Norms of one position, such as layer norm: each group is a short, contiguous *row*.
#pragma once

#include "device/cpu/isa.h"
#include "norm/engine.h"

namespace jaxconv::norm::rows {

bool takes(const Problem& problem);
WorkspaceSize workspace_size(const Problem& problem);
bool fits(const Problem& problem, const Workspace& workspace);
void run(const Problem& problem, Workspace workspace, const Context& context);

// A thread's samples, which share an instance of each parameter gradient.
struct Stretch {
  int64_t first_sample, end_sample;
  float *scale_sums, *bias_sums, *input_bias_sums;  // [channel], zero at first; null if unwanted
};

template <cpu::Isa>
void run_stretch(const Problem& problem, const Stretch& stretch);

}  // namespace jaxconv::norm::rows
