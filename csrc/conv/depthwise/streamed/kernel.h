#pragma once

#include "conv/depthwise/streamed/schedule.h"

namespace jaxconv::conv::depthwise::streamed {

struct Launch {
  Task task;
  Schedule schedule;
  SumTargets sums;
};

void launch_scalar(const Launch& launch, const Context& context);
void launch_tensor(const Launch& launch, const Context& context);

// Runs all of a task's kernels.
inline void run(const Task& task, const Schedule& schedule, Workspace workspace,
                const Context& context) {
  const auto launch = kStencils[schedule.stencil].is_tensor() ? launch_tensor : launch_scalar;
  summing(task, schedule.rows_of_sums(), workspace, context,
          [&](const SumTargets& sums) { launch({task, schedule, sums}, context); });
}

}  // namespace jaxconv::conv::depthwise::streamed
