#pragma once

#include "conv/depthwise/tiled/tiling.h"

namespace jaxconv::conv::depthwise::tiled {

// Runs all of a task's kernels with the given tiling.
void run(const Task& task, const Tiling& tiling, Workspace workspace, const Context& context);

}  // namespace jaxconv::conv::depthwise::tiled
