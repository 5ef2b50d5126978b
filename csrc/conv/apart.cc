#include "conv/apart.h"

#include "conv/backend.h"
#include "conv/reference/neighbours.h"

namespace jaxconv::conv {

constexpr int kOfInput = 2, kOfPartialSums = 3, kOfKernel = 4;  // uses of a loan

void run_apart(const Problem& p, const Step& step, const Context& context,
               const std::function<void(const Tensors&)>& run) {
  const Neighbours& n = step.tensors.neighbours;
  const Geometry& g = p.geometry;
  const auto run_plain = backend_for(context.platform).run_apart;
  auto on_x = [&](Apart::Job job, const void* from, void* to) {
    return Apart{job, p.dtype, n, p.batch, g.input_positions(), g.in_channels, from, to};
  };

  Tensors tensors = step.tensors;
  std::optional<WorkspaceOrLoan> input;
  if (n.prologue) {
    input.emplace(Workspace(), p.batch * g.input_size() * size_of(p.dtype), context, kOfInput);
    tensors.input = input->workspace.data();
    if (!n.x) run_plain(on_x(Apart::kActivate, p.x, tensors.input), context);
  }
  run(tensors);
  if (!n.moments && !n.x) return;

  Apart last =
      n.x ? on_x(Apart::kDifferentiate, tensors.input, p.dx.data)
          : Apart{Apart::kMeasure, p.dtype, n, p.batch, p.y_positions(), p.y_channels(), p.y};
  const WorkspaceOrLoan sums({}, last.threads() * n.partial_floats() * sizeof(float), context,
                             kOfPartialSums);
  last.partial = sums.workspace.data();
  run_plain(last, context);
}

WorkspaceOrLoan standardised_apart(const Problem& p, const Context& context) {
  const Parameter& w = p.w;
  WorkspaceOrLoan copy({}, w.instances * w.size * size_of(w.dtype), context, kOfKernel);
  Apart job{Apart::kStandardise,  w.dtype, {}, w.instances, 1, p.y_channels(), w.data,
            copy.workspace.data()};
  job.neighbours.kernel_norm = p.neighbours.kernel_norm;
  job.kernel_size = w.size, job.channel_pitch = p.geometry.pitches().output;
  backend_for(context.platform).run_apart(job, context);
  return copy;
}

}  // namespace jaxconv::conv
