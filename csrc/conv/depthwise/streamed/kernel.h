// The streamed kernels, from the host.
#pragma once

#include "conv/depthwise/streamed/schedule.h"
#include "conv/depthwise/task.h"
#include "device/cuda/device.h"

namespace jaxconv::conv::depthwise::streamed {

// Those that can do the task, the best first.
std::vector<Stencil> stencils_for(const Task& task);

// Choices that a sweep may force. Zero leaves each to the rules.
struct Overrides {
  int most_lanes = 0, waves = 0;
};

// Empty if the tensors are too large, or the device or the workspace too small.
std::optional<Schedule> choose_schedule(const Task& task, const Stencil& stencil,
                                        const cuda::Device& device, int64_t workspace_bytes,
                                        const Overrides& overrides = {});

jit::Source source_of(const Task& task, const Stencil& stencil);

// Runs all of a task's kernels.
void run(const Task& task, const Schedule& schedule, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::depthwise::streamed
