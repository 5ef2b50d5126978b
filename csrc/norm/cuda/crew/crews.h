// The crew kernel, from the host.
#pragma once

#include <optional>

#include "device/cuda/device.h"
#include "norm/cuda/crew/shape.h"
#include "norm/problem.h"

namespace jaxconv::norm::crew {

struct Crews {
  Shape shape;
  int segments, parts;
  int64_t workspace_bytes;

  jit::Source source() const { return jit::source_of("norm/cuda/crew/kernel.cuh", shape); }
};

// Choices that a sweep may force. Zero leaves each to the rules.
struct Overrides {
  int values = 0, waves = 0;
};

// Empty if a group does not fit in a crew's registers, or the workspace is too small.
std::optional<Crews> choose_crews(const Problem& problem, const cuda::Device& device,
                                  int64_t workspace_bytes, const Overrides& overrides = {});

// Whether they are faster than teams, if they fit.
bool beats_teams(const Problem& problem);

// Runs all of a problem's kernels.
void run(const Problem& problem, const Crews& crews, Workspace workspace, const Context& context);

}  // namespace jaxconv::norm::crew
