#include "conv/planner.h"

#include "conv/backend.h"
#include "conv/costs.h"
#include "conv/form.h"

namespace jaxconv::conv {
namespace {

// Whenever a buffer has moved, XLA updates a whole CUDA graph on the host before any of it runs. A
// call that stays out of graphs cuts a step into shorter ones, which hides that. It costs the host
// more, so it must keep the GPU busy meanwhile: an H100 for this long.
constexpr double kLeastUncapturedMicroseconds = 45;
// In a model, the layers around it also keep the GPU busy, and they make the graphs much longer.
// That does not hold for a call that has taken them in, up to the activation.
constexpr int kWorkPerCallInModel = 4;

bool takes(const Engine* engine, const Pass& pass) {
  return engine->reads(pass) && engine->refusal(pass).empty();
}

bool is_opaque(const Engine* engine) { return engine->is_opaque(); }

bool is_captured(const Problem& p, bool in_model) {
  const bool has_neighbours = in_model && !p.epilogue.activates();
  const double least = least_cost({Writes::kOutput, p.geometry, p.dtype, p.batch});
  return least * (has_neighbours ? kWorkPerCallInModel : 1) < kLeastUncapturedMicroseconds;
}

CallPlan plan_workspace(const Problem& p, Platform platform) {
  CallPlan plan;
  bool serves_neighbours = true, sums_bias = false;
  for (const Step& step : steps_of(p)) {
    const Candidates candidates = candidates_for(step.pass, platform);
    serves_neighbours &= !step.pass.neighbours || is_absorbed(step.pass, candidates);
    for (const Engine* engine : candidates.tuned)
      plan.use(engine->name, engine->workspace(step.pass));
    if (candidates.fallback)
      plan.workspace = plan.workspace | candidates.fallback->workspace(step.pass);
    sums_bias = p.sums_bias_with_dw() && is_absorbed(step.pass, candidates);
    plan.absorbs_stages =
        serves_neighbours &&
        (!p.epilogue || (step.pass.epilogue && is_absorbed(step.pass, candidates)));
    if (!candidates.tuned.empty()) {
      const auto& tuned = candidates.tuned;
      const bool is_slow = !candidates.cheapest();
      const std::string others =
          candidates.refusals.empty() ? "" : concat(" (", candidates.refusals, ")");
      if (is_slow || (!candidates.fallback && std::all_of(tuned.begin(), tuned.end(), is_opaque)))
        plan.reason = concat(tuned[0]->name, is_slow ? " has" : " may have",
                             " only slow plans for the ", step.name, " pass", others);
      continue;
    }
    if (!candidates.last_resort) return {{}, candidates.refusals};
    plan.reason = candidates.refusals;
    plan.use(candidates.last_resort->name, {});
  }
  if (!p.backward || p.neighbours) return plan;
  // An expression's kernel makes dz and all sums in one pass, where XLA takes several.
  plan.absorbs_stages =
      p.epilogue.program.size || (!p.epilogue.activates() && (!p.dbias || sums_bias));
  const Problem rest = after_epilogue(p);
  if (const Engine* engine = whole_call_engine(rest, platform)) {
    const CallPlan whole = engine->whole_calls->plan(rest);
    plan.use(engine->name, whole.workspace);
    plan.kernels = whole.kernels;
  }
  plan.workspace = plan.workspace | backend_for(platform).start_backward_workspace(p);
  return plan;
}

// Their kernels compile side by side, ahead of the first call.
std::vector<const Engine*> likely_to_run(const Pass& pass, Platform platform) {
  const Candidates candidates = candidates_for(pass, platform);
  std::vector<const Engine*> engines = candidates.tuned;
  if (!pass.numerics.tunes() && !engines.empty()) engines.resize(1);
  auto may_disappoint = [&](const Engine* e) { return is_opaque(e) && !e->is_usual(pass); };
  if (candidates.fallback && std::all_of(engines.begin(), engines.end(), may_disappoint))
    engines.push_back(candidates.fallback);
  return engines;
}

// As a kernel of its own. Even where cuDNN can absorb it, a bare plan may be faster.
bool may_run_epilogue(const Problem& p, Platform platform) {
  if (p.backward && !p.sums_bias_with_dw()) return p.epilogue.activates() || p.dbias;
  const Pass pass = steps_of(p).back().pass;
  const auto engines = likely_to_run(pass, platform);
  auto may_leave = [&](const Engine* e) {
    return !pass.epilogue || is_opaque(e) || !e->absorbs(pass);
  };
  return (p.epilogue || p.dbias) && std::any_of(engines.begin(), engines.end(), may_leave);
}

}  // namespace

CallPlan plan_steps(const Problem& p, Platform platform) {
  CallPlan plan = plan_workspace(p, platform);
  for (const Step& step : separate_steps(p, platform)) {
    for (const Engine* engine : likely_to_run(step.pass, platform)) {
      if (!engine->kernels) continue;
      const auto more = engine->kernels(step.pass, plan.workspace.bytes(p.batch));
      plan.kernels.insert(plan.kernels.end(), more.begin(), more.end());
    }
  }
  const auto epilogue_source = backend_for(platform).epilogue_source;
  if (epilogue_source && jit::is_available() && !plan.engines.empty() &&
      may_run_epilogue(p, platform))
    plan.kernels.push_back(epilogue_source(p));
  if ((p.epilogue.program.size || p.neighbours.prologue.program.size) &&
      (!epilogue_source || !jit::is_available()))
    plan.reason = "an expression is fast only where it is compiled, by NVRTC";
  if (const int64_t dz = p.dz_bytes_per_sample())
    plan.workspace = WorkspaceSize{0, dz} + plan.workspace;
  return plan;
}

CallPlan plan_call(const Problem& p, Destination to) {
  const Engine* engine = whole_call_engine(p, to.platform);
  CallPlan plan = engine ? engine->whole_calls->plan(p) : plan_steps(p, to.platform);
  for (const Step& step : steps_of(p)) {
    if (!p.transposed && is_bound_by_kernel(step.pass, to))
      plan.reason = "its kernel outweighs its data, so it is faster as a matrix product";
  }
  plan.is_captured = to.platform != Platform::kCuda || is_captured(p, to.in_model);
  return plan;
}

double cost_of_call(const Problem& p) {
  const Engine* whole = p.neighbours ? whole_call_engine(p, Platform::kCuda) : nullptr;
  double total = whole ? whole->whole_calls->cost_of_neighbours(p) : 0;
  for (Step step : steps_of(p)) {
    if (whole) step.pass.neighbours = {};
    const Candidates candidates = candidates_for(step.pass, Platform::kCuda);
    total +=
        !step.pass.neighbours || is_absorbed(step.pass, candidates) ? candidates.cost : INFINITY;
  }
  return total;
}

const Engine* whole_call_engine(const Problem& p, Platform platform) {
  const std::vector<Step> steps = steps_of(p);
  if (steps.empty() || p.neighbours.kernel_norm) return nullptr;
  // This runs for every call, and wording a refusal is slow, so the others are asked last.
  auto takes_first = [&](const Engine* engine) { return takes(engine, steps.front().pass); };
  const auto& engines = backend_for(platform).engines;
  const auto found = std::find_if(engines.begin(), engines.end(), [&](const Engine* engine) {
    return engine->whole_calls && takes_first(engine);
  });
  if (found == engines.end() || std::any_of(engines.begin(), found, takes_first)) return nullptr;
  if (p.neighbours && !(*found)->whole_calls->cost_of_neighbours) return nullptr;
  const bool is_best = std::all_of(steps.begin(), steps.end(), [&](Step step) {
    step.pass.epilogue = {}, step.pass.neighbours = {};
    return takes(*found, step.pass) && (cost_on(**found, step.pass) <= least_cost(step.pass) ||
                                        candidates_for(step.pass, platform).cheapest() == *found);
  });
  return is_best && (*found)->whole_calls->takes(p) ? *found : nullptr;
}

std::vector<Step> steps_of(const Problem& p, const void* z) {
  std::vector<Step> steps;
  auto add = [&](const char* name, Writes writes, const void* x, const Parameter& kernel,
                 const Neighbours& neighbours) {
    Tensors tensors{const_cast<void*>(x), kernel.data, const_cast<void*>(z), {},
                    neighbours,           p.head};
    if (p.transposed) std::swap(tensors.input, tensors.output);
    const Pass pass{writes,           p.geometry, p.dtype, p.batch,
                    kernel.instances, p.numerics, {},      kernel.dtype != p.dtype,
                    neighbours};
    steps.push_back({name, pass, tensors});
  };
  if (!p.backward || p.recomputes_activation())
    add("forward", p.transposed ? Writes::kInput : Writes::kOutput, p.x, p.w, p.neighbours);
  if (const int64_t samples = p.w.samples_per_instance;
      !p.backward && p.epilogue.samples_sharing(samples) == samples)
    steps[0].pass.epilogue = steps[0].tensors.epilogue = p.epilogue;
  if (p.dx)
    add("input-gradient", p.transposed ? Writes::kOutput : Writes::kInput, p.dx.data, p.w,
        p.dx_neighbours);
  if (p.dw) add("kernel-gradient", Writes::kKernel, p.x, p.dw, p.neighbours);
  if (p.sums_bias_with_dw())
    steps.back().pass.epilogue.bias = steps.back().tensors.epilogue.bias = p.dbias;
  return steps;
}

std::vector<Step> separate_steps(const Problem& p, Platform platform) {
  std::vector<Step> steps = steps_of(p);
  if (p.backward && whole_call_engine(after_epilogue(p), platform))
    steps.resize(p.recomputes_activation());
  return steps;
}

Problem after_epilogue(Problem p, const void* dz) {
  if (p.epilogue.activates()) p.dy = dz;
  p.epilogue = {};
  p.dbias = {};
  for (Parameter& gradient : p.dcoefficients) gradient = {};
  return p;
}

}  // namespace jaxconv::conv
