#include "conv/depthwise/streamed/kernel.h"

#include <map>

#include "runtime/jit/cuda/kernel.h"

namespace jaxconv::conv::depthwise::streamed {

// In their order in Stencil.
static Shape fields_of(const Stencil& s) {
  return {s.planes,          s.rows,   s.columns,      s.stride,         int(s.job),
          s.strip,           s.blocks, s.slab_words,   s.cuts_line,      int(s.dtype),
          int(s.activation), s.gates,  s.row_dilation, s.column_dilation};
}

jit::Source source_of(const Stencil& stencil) {
  const std::string kind = stencil.is_tensor() ? "tensor" : "scalar";
  return {"conv/depthwise/streamed/" + kind + "_kernel.cuh",
          "jaxconv_depthwise_" + kind,
          {jit::initialiser("JAXCONV_STENCIL", fields_of(stencil))}};
}

void run(const Task& task, const Schedule& schedule, Workspace workspace, const Context& context) {
  thread_local std::map<std::pair<int, Shape>, jit::Kernel*> known;  // Writing a source is slow.
  jit::Kernel*& kernel = known[{cuda::current_device().ordinal, fields_of(schedule.stencil)}];
  if (!kernel) kernel = &jit::Kernel::of(source_of(schedule.stencil));
  summing(task, schedule.rows_of_sums(), workspace, context, [&](const SumTargets& sums) {
    const Launch launch{task, schedule, sums};
    kernel->launch({schedule.blocks(), schedule.stencil.threads(), schedule.shared_bytes}, context,
                   &launch);
  });
}

}  // namespace jaxconv::conv::depthwise::streamed
