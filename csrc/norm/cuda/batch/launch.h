// The batch-norm kernel, from the host.
#pragma once

#include <optional>

#include "device/cuda/device.h"
#include "norm/cuda/batch/shape.h"
#include "norm/engine.h"

namespace jaxconv::norm::batch {

struct Config {
  Shape shape;
  Layout layout;
  int64_t workspace_bytes;

  jit::Source source(const Problem& p) const {
    return jit::source_of("norm/cuda/batch/kernel.cuh", shape, p.epilogue.program, p.prologue);
  }
};

// Empty unless the problem is a batch norm: one sample, with a group for each channel. A sweep may
// force the number of `slabs`.
std::optional<Config> choose_config(const Problem& problem, const cuda::Device& device,
                                    int64_t workspace_bytes, int slabs = 0);

void run(const Problem& problem, const Config& config, Workspace workspace, const Context& context);

}  // namespace jaxconv::norm::batch
