#include "norm/cuda/cooperative/launch.h"

#include "norm/cuda/gradients.h"
#include "runtime/jit/cuda/module.h"

namespace jaxconv::norm {

jit::Source cooperative_source(const Problem& p) {
  const CooperativeShape shape{p.dtype,           p.result_dtype,
                               p.channels_last,   p.is_interleaved(),
                               vector_size(p),    bool(p.epilogue.residual),
                               bool(p.dskip),     bool(p.dx),
                               bool(p.dresidual), p.wanted_gradients()};
  return jit::source_of(
      p.backward ? "norm/cuda/cooperative/backward.cuh" : "norm/cuda/cooperative/forward.cuh",
      shape, p.epilogue.program, p.prologue);
}

void run_cooperative(const Problem& p, const Tiling& tiling, Workspace workspace,
                     const Context& context) {
  auto* mailbox = reinterpret_cast<double2*>(workspace.take(workspace_bytes(p, tiling)));
  summing(p, mailbox + mailbox_entries(p, tiling), partial_rows(p, tiling), context,
          [&](const GradientSums& sums) {
            const Launch launch{p, tiling, mailbox, sums};
            jit::Module::of(cooperative_source(p))
                ->launch(p.backward ? "jaxconv_norm_cooperative_backward"
                                    : "jaxconv_norm_cooperative_forward",
                         grid_of(p, tiling), context, &launch);
          });
}

}  // namespace jaxconv::norm
