// Hands a call to an engine that does it whole, or else splits it into raw passes, with the bias
// and the activation before or after them.
#include "conv/targets.h"

#include "conv/backend.h"
#include "conv/plan_cache.h"
#include "conv/planner.h"

namespace jaxconv::conv {
namespace {

struct Step {
  const char* name;
  Pass pass;
  Tensors tensors;
};

// `z` is on y's side: the convolution's result going forward, and its gradient going backward.
Step make_step(const Problem& p, const char* name, Writes writes, const void* x,
               const Parameter& kernel, const void* z) {
  Step step{name,
            {writes, p.geometry, p.dtype, p.batch, kernel.instances, p.numerics},
            {const_cast<void*>(x), kernel.data, const_cast<void*>(z)}};
  if (p.transposed) {
    std::swap(step.tensors.input, step.tensors.output);
    if (writes != Writes::kKernel) {
      step.pass.writes = writes == Writes::kInput ? Writes::kOutput : Writes::kInput;
    }
  }
  return step;
}

Ending ending_of(const Problem& p) {
  if (p.backward) return {};
  return {p.bias ? std::optional(p.bias.dtype) : std::nullopt, p.has_residual, p.activation,
          p.has_saved};
}

// The convolution of x comes first, if there is one.
std::vector<Step> steps_of(const Problem& p, const void* z) {
  std::vector<Step> steps;
  if (!p.backward || p.recomputes_activation()) {
    Step& step = steps.emplace_back(make_step(p, "forward", Writes::kOutput, p.x, p.w, z));
    if (ending_of(p) && (p.bias.instances <= 1 || p.bias.instances == p.w.instances)) {
      step.pass.ending = ending_of(p);
      step.tensors.finish = {p.y, p.bias, p.residual, p.activation};
    }
  }
  if (p.wants_dx) steps.push_back(make_step(p, "input-gradient", Writes::kInput, p.dx, p.w, z));
  if (p.dw) steps.push_back(make_step(p, "kernel-gradient", Writes::kKernel, p.x, p.dw, z));
  return steps;
}

// Behind an activation, the backward pass keeps dz at the front of its workspace.
int64_t dz_bytes_per_sample(const Problem& p) {
  if (!p.backward || p.activation == Activation::kNone) return 0;
  return p.y_positions() * p.y_channels() * size_of(p.dtype);
}

// What is left of a backward call once dz and the bias's gradient are known.
Problem after_activation(Problem p, const void* dz) {
  if (p.activation != Activation::kNone) p.dy = dz;
  p.activation = Activation::kNone;
  p.has_saved = false;
  p.bias = p.dbias = {};
  return p;
}

const Engine* fusing_engine(const Problem& p, Platform platform) {
  const std::vector<Step> steps = steps_of(p, nullptr);
  return steps.empty() ? nullptr : fusing_engine(p, steps.front().pass, platform);
}

template <class Body>
auto explaining_failure(const Problem& p, const char* pass, Body&& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    fail("the ", pass, " pass failed: ", error.what(), "\nTo reproduce:\n", reproduction(p));
  }
}

void* take_dz(const Problem& p, Workspace& workspace) {
  return explaining_failure(p, "backward",
                            [&] { return workspace.take(p.batch * dz_bytes_per_sample(p)); });
}

template <bool kIsBackward>
Selection select(const Call& call, Platform platform) {
  const Problem p = parse_problem(call, kIsBackward);
  if (const Engine* engine = fusing_engine(p, platform)) return engine->fusion->select(p);

  Selection selection;
  for (const Step& step : steps_of(p, nullptr)) {
    const Candidates candidates = candidates_for(step.pass, platform);
    for (const Engine* engine : candidates.tuned)
      selection.use(engine->name, engine->workspace(step.pass));
    if (ending_of(p)) selection.adds_pass = !candidates.finish(step.pass);
    if (!candidates.tuned.empty()) continue;
    if (!candidates.last_resort) return {{}, candidates.refusals, {}};
    selection.reason = candidates.refusals;
    selection.use(candidates.last_resort->name, {});
  }
  if (!kIsBackward) return selection;
  selection.adds_pass = p.activation != Activation::kNone || p.dbias;
  const Problem rest = after_activation(p, nullptr);
  if (const Engine* engine = fusing_engine(rest, platform))
    selection.use(engine->name, engine->fusion->select(rest).workspace);
  selection.workspace = selection.workspace | backend_for(platform).start_backward_workspace(p);
  if (const int64_t dz = dz_bytes_per_sample(p))
    selection.workspace = WorkspaceSize{0, dz} + selection.workspace;
  return selection;
}

template <bool kIsBackward>
void prepare(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, kIsBackward);
  if (fusing_engine(p, context.platform)) return;
  Workspace workspace = call.workspace();
  take_dz(p, workspace);
  for (const Step& step : steps_of(p, nullptr)) {
    explaining_failure(p, step.name,
                       [&] { plan_for(step.pass, workspace.bytes(), context, true); });
  }
}

bool run_fused(const Problem& p, Workspace workspace, const Context& context) {
  const Engine* engine = fusing_engine(p, context.platform);
  return engine && explaining_failure(p, p.backward ? "backward" : "forward",
                                      [&] { return engine->fusion->run(p, workspace, context); });
}

// Returns whether the step also did the call's Ending.
bool run_step(const Problem& p, const Step& step, Workspace workspace, const Context& context) {
  return explaining_failure(p, step.name, [&] {
    const auto plan = plan_for(step.pass, workspace.bytes(), context, false);
    plan->run(step.tensors, workspace, context);
    return step.pass.ending && plan->finishes;
  });
}

void run_forward(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, false);
  if (run_fused(p, call.workspace(), context)) return;
  void* z = p.has_saved ? p.saved : p.y;
  if (run_step(p, steps_of(p, z).front(), call.workspace(), context) || !ending_of(p)) return;
  explaining_failure(p, "forward",
                     [&] { backend_for(context.platform).finish_forward(p, z, context); });
}

void run_backward(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, true);
  Workspace workspace = call.workspace();
  if (run_fused(p, workspace, context)) return;
  void* dz = take_dz(p, workspace);
  const Problem rest = after_activation(p, dz);
  if (p.recomputes_activation()) run_step(p, steps_of(p, dz).front(), workspace, context);
  if (p.activation != Activation::kNone || p.dbias) {
    explaining_failure(p, "bias-gradient", [&] {
      backend_for(context.platform).start_backward(p, dz, workspace, context);
    });
    if (run_fused(rest, workspace, context)) return;
  }
  for (const Step& step : steps_of(rest, rest.dy)) run_step(p, step, workspace, context);
}

}  // namespace

const Target kForward{"jaxconv_conv_forward", select<false>, run_forward, prepare<false>,
                      plan_epoch};
const Target kBackward{"jaxconv_conv_backward", select<true>, run_backward, prepare<true>,
                       plan_epoch};

}  // namespace jaxconv::conv
