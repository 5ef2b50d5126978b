#pragma once

#include "conv/depthwise/tiling.h"

namespace jaxconv::conv::depthwise {

// Runs all of a task's kernels with the given tiling.
void run_tiled(const Task& task, const Tiling& tiling, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::depthwise
