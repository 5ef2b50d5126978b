#include "conv/depthwise/streamed/kernel.h"

#include "runtime/jit/cuda/module.h"

namespace jaxconv::conv::depthwise::streamed {

jit::Source source_of(const Task& task, const Stencil& stencil) {
  return jit::source_of(stencil.is_tensor() ? "conv/depthwise/streamed/tensor_kernel.cuh"
                                            : "conv/depthwise/streamed/scalar_kernel.cuh",
                        stencil, task.epilogue.program, task.neighbours.prologue);
}

void run(const Task& task, const Schedule& schedule, Workspace workspace, const Context& context) {
  const auto module = jit::Module::of(source_of(task, schedule.stencil));
  const char* name =
      schedule.stencil.is_tensor() ? "jaxconv_depthwise_tensor" : "jaxconv_depthwise_scalar";
  summing(task, schedule.rows_of_sums(), workspace, context, [&](const SumTargets& sums) {
    const Launch launch{task, schedule, sums};
    module->launch(name, {schedule.blocks(), schedule.stencil.threads(), schedule.shared_bytes},
                   context, &launch);
  });
}

}  // namespace jaxconv::conv::depthwise::streamed
