// Runs a call as the planner has laid it out: whole on one engine, or as raw passes with the
// epilogue after them and its gradient before them.
#include "conv/apart.h"
#include "conv/backend.h"
#include "conv/plan_cache.h"
#include "conv/planner.h"
#include "runtime/memory.h"
#include "runtime/site.h"

namespace jaxconv::conv {
namespace {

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
                            [&] { return workspace.take(p.batch * p.dz_bytes_per_sample()); });
}

// Of a call that is split into steps. If a depthwise one was planned as a whole call, with NVRTC or
// by an earlier release, it has declared less than that.
int64_t bytes_for_steps(const Problem& p, int64_t declared, const Context& context) {
  if (context.platform != Platform::kCuda || !p.geometry.is_depthwise()) return declared;
  auto plan = [&] {
    return std::make_shared<int64_t>(plan_steps(p, context.platform).workspace.bytes(p.batch));
  };
  return greater(declared,
                 *(context.belongings ? context.belongings->get<int64_t>({}, plan) : plan()));
}

WorkspaceOrLoan room_for_steps(const Problem& p, Workspace declared, const Context& context) {
  return {declared, bytes_for_steps(p, declared.bytes(), context), context, 1};
}

template <bool kIsBackward>
CallPlan plan(const Call& call, Destination destination) {
  return plan_call(parse_problem(call, kIsBackward), destination);
}

template <bool kIsBackward>
double cost(const Call& call) {
  return cost_of_call(parse_problem(call, kIsBackward));
}

template <bool kIsBackward>
void prepare(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, kIsBackward);
  if (const auto compile = backend_for(context.platform).compile) compile(p);
  if (whole_call_engine(p, context.platform)) return;
  Workspace workspace(nullptr, bytes_for_steps(p, call.workspace().bytes(), context));
  take_dz(p, workspace);
  const Tuning tuning = call.flag("has_peers", false) ? Tuning::kBounded : Tuning::kInFull;
  for (const Step& step : separate_steps(p, context.platform)) {
    explaining_failure(p, step.name,
                       [&] { plan_for(step.pass, workspace.bytes(), context, tuning); });
  }
}

bool run_whole(const Problem& p, Workspace workspace, const Context& context) {
  const Engine* engine = whole_call_engine(p, context.platform);
  return engine && explaining_failure(p, p.backward ? "backward" : "forward", [&] {
           return engine->whole_calls->run(p, workspace, context);
         });
}

template <class Run>
void with_neighbours(const Problem& p, const Step& step, const Plan& plan, const Context& context,
                     Run&& run) {
  step.pass.neighbours && !plan.serves_neighbours ? run_apart(p, step, context, run)
                                                  : run(step.tensors);
}

void run_forward(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, false);
  if (run_whole(p, call.workspace(), context)) return;
  const WorkspaceOrLoan room = room_for_steps(p, call.workspace(), context);
  const Workspace workspace = room.workspace;
  explaining_failure(p, "forward", [&] {
    Step step = steps_of(p, p.y).front();
    const auto plan = plan_for(step.pass, workspace.bytes(), context, Tuning::kNone);
    std::optional<WorkspaceOrLoan> kernel;
    if (p.neighbours.kernel_norm && !plan->standardises)
      step.tensors.kernel = kernel.emplace(standardised_apart(p, context)).workspace.data();
    with_neighbours(p, step, *plan, context, [&](Tensors tensors) {
      if (!p.epilogue || (step.pass.epilogue && plan->absorbs))
        return plan->run(tensors, workspace, context);
      void*& z = p.transposed ? tensors.input : tensors.output;
      if (p.epilogue.preactivation) z = p.epilogue.preactivation.data;
      plan->run(tensors, workspace, context);
      backend_for(context.platform).finish_forward(p, z, context);
    });
  });
}

void run_backward(const Call& call, const Context& context) {
  const Problem p = parse_problem(call, true);
  if (run_whole(p, call.workspace(), context)) return;
  const WorkspaceOrLoan room = room_for_steps(p, call.workspace(), context);
  Workspace workspace = room.workspace;
  void* dz = take_dz(p, workspace);
  // None of the steps reads what another writes. Returns whether the last has done its epilogue.
  auto run = [&](std::vector<Step> steps) {
    std::vector<std::shared_ptr<const Plan>> plans;
    for (const Step& step : steps) {
      plans.push_back(explaining_failure(p, step.name, [&] {
        return plan_for(step.pass, workspace.bytes(), context, Tuning::kNone);
      }));
    }
    if (plans.size() == 2 && plans[0]->overlaps && plans[1]->overlaps)
      steps[0].tensors.overlaps_next = steps[1].tensors.overlaps_previous = true;
    for (size_t i = 0; i < steps.size(); ++i) {
      explaining_failure(p, steps[i].name, [&] {
        with_neighbours(p, steps[i], *plans[i], context, [&](const Tensors& tensors) {
          plans[i]->run(tensors, workspace, context);
        });
      });
    }
    return !steps.empty() && steps.back().pass.epilogue && plans.back()->absorbs;
  };
  auto start_backward = [&] {
    explaining_failure(p, "bias-gradient", [&] {
      backend_for(context.platform).start_backward(p, dz, workspace, context);
    });
  };
  if (p.sums_bias_with_dw()) {
    if (!run(steps_of(p, p.dy))) start_backward();
    return;
  }
  const Problem rest = after_epilogue(p, dz);
  if (p.recomputes_activation()) run({steps_of(p, dz).front()});
  if (p.epilogue.activates() || p.dbias) {
    start_backward();
    if (run_whole(rest, workspace, context)) return;
  }
  run(steps_of(rest, rest.dy));
}

}  // namespace

extern const Target kForward{"jaxconv_conv_forward", plan<false>, run_forward,
                             prepare<false>,         plan_epoch,  cost<false>};
extern const Target kBackward{"jaxconv_conv_backward", plan<true>, run_backward,
                              prepare<true>,           plan_epoch, cost<true>};

}  // namespace jaxconv::conv
