// The register kernel, from the host.
#pragma once

#include <optional>

#include "device/cuda/device.h"
#include "norm/cuda/registers/shape.h"
#include "norm/engine.h"

namespace jaxconv::norm::registers {

struct Config {
  Shape shape;
  int segments, parts;
  int64_t workspace_bytes;

  jit::Source source(const Problem& p) const {
    return jit::source_of("norm/cuda/registers/kernel.cuh", shape, p.epilogue.program, p.prologue);
  }
};

// Choices that a sweep may force. Zero leaves each to the rules.
struct Overrides {
  int values = 0, waves = 0;
};

// Empty if a group does not fit in a subblock's registers, or the workspace is too small.
std::optional<Config> choose_config(const Problem& problem, const cuda::Device& device,
                                    int64_t workspace_bytes, const Overrides& overrides = {});

// Whether it is faster than the cooperative kernels, if a group fits.
bool beats_cooperative(const Problem& problem);

// Runs all of a problem's kernels.
void run(const Problem& problem, const Config& config, Workspace workspace, const Context& context);

}  // namespace jaxconv::norm::registers
