#include "conv/apart.h"

#include "conv/backend.h"
#include "conv/reference/neighbours.h"
#include "runtime/memory.h"

namespace jaxconv::conv {

void run_apart(const Problem& p, const Step& step, const Context& context,
               const std::function<void(const Tensors&)>& run) {
  constexpr int kOfInput = 2, kOfPartialSums = 3;  // uses of a loan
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

}  // namespace jaxconv::conv
