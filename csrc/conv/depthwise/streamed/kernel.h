#pragma once

#include "conv/depthwise/streamed/schedule.h"

namespace jaxconv::conv::depthwise::streamed {

// Runs all of a task's kernels.
void run(const Task& task, const Schedule& schedule, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::depthwise::streamed
