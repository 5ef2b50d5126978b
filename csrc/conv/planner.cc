#include "conv/planner.h"

#include <cmath>
#include <map>

#include "conv/backend.h"

namespace jaxconv::conv {
namespace {

// Tensor cores take channels in multiples of this. Fewer leave them mostly idle.
constexpr int kChannelTile = 8;
// From this many positions per stride, cuDNN's strided kernels lose to a copy and a dense one.
constexpr int kLargeStride = 16;
// Smaller strides are folded in only where the kernel grows by no more than this.
constexpr double kMostTapGrowth = 1.15;
// With this many channels once strides are folded in, and this many outputs, cuDNN's matrix product
// is worth the copy.
constexpr int kLargeDepth = 128, kLargeColumns = 256;
// The depthwise kernels take this many positions of a line at once.
constexpr int kLeastLine = 16;
// Below this, a dilated line's halo is a small part of the implicit-GEMM engine's tiles.
constexpr int kLargeDilation = 16;
// Transposed convolutions keep up with ordinary ones only on whole tiles, and with small strides.
// The summed kernel is larger too: moving it costs what the products of 250 positions save.
constexpr int kLeastUpsampledChannels = 32, kMostUpsampling = 2, kLeastUpsampledPositions = 512;
// An H100's rates in 16 bits, and what one more kernel costs it.
constexpr double kBytesPerMicrosecond = 3e6, kProductsPerMicrosecond = 4e8, kLaunchMicroseconds = 3;
// Moving the kernel once more is worth a pass over a result that is this many times as large.
constexpr int kLeastOutputsPerWeight = 2;
// A kernel of this many bytes bounds a pass that has this many output channels for each window. XLA
// copies the windows tap by tap, up to so many along an axis.
constexpr int kLeastBindingBytes = 4 << 20, kLeastOutputsPerWindow = 2, kMostCopiedTaps = 64;
// Below this many input channels, a part of a convolution spends its time on its epilogue.
constexpr int kLeastPartChannels = 32;
// Whenever a buffer has moved, XLA updates a whole CUDA graph on the host before any of it runs. A
// call that stays out of graphs cuts a step into shorter ones, which hides that. It costs the host
// more, so it must keep the GPU busy meanwhile: an H100 for this long.
constexpr double kLeastUncapturedMicroseconds = 45;
// In a model, the layers around it also keep the GPU busy, and they make the graphs much longer.
// That does not hold for a call that has taken them in, up to the activation.
constexpr int kWorkPerCallInModel = 4;

bool takes(const Engine* engine, const Pass& pass) {
  return engine->has_layout(pass) && engine->refusal(pass).empty();
}

bool is_opaque(const Engine* engine) { return engine->is_usual; }

template <class Test>
bool any_engine(Platform platform, Test&& test) {
  const auto& engines = backend_for(platform).engines;
  return std::any_of(engines.begin(), engines.end(), test);
}

bool leads(const Engine* engine, const Pass& pass) {
  return takes(engine, pass) && engine->priority(pass) <= Priority::kLeads;
}

bool leads_with_kio(const Pass& pass) {
  return any_engine(Platform::kCuda,
                    [&](const Engine* e) { return e->takes_kio && leads(e, pass); });
}

// Whether one engine that passes the test leads in all three passes.
template <class Test>
bool leads_throughout(Pass pass, Platform platform, Test&& test) {
  pass.instances = 1;
  return any_engine(platform, [&](const Engine* engine) {
    bool does = test(engine);
    for (Writes writes : {Writes::kOutput, Writes::kInput, Writes::kKernel})
      pass.writes = writes, does = does && leads(engine, pass);
    return does;
  });
}

const char* rewrite_of_dilation(const Pass& pass, bool is_depthwise) {
  const Axis& a = pass.geometry.axes[kMaxRank - 1];
  bool applies = pass.writes == Writes::kOutput && pass.geometry.rank == 1 && a.stride == 1;
  for (int64_t n : {a.input, a.pad_low, a.pad_high}) applies &= n >= 0 && n % a.dilation == 0;
  if (!applies || a.dilation == 1) return "";
  if (is_depthwise && a.input < kLeastLine * a.dilation) return "";
  // As channels, the phases each get a kernel gradient, which 16 bits would round before their sum.
  if (is_depthwise) return size_of(pass.dtype) == 2 ? "to columns" : "to channels";
  // cuDNN's kernels for Hopper take only small dilations.
  const bool pays = a.dilation >= kLargeDilation || !leads_with_kio(pass);
  return pays ? "to columns" : "";
}

Shape blocks_of(const Geometry& g) {
  Shape blocks;
  int64_t positions = 1;
  for (int i = kMaxRank - g.rank; i < kMaxRank; ++i) {
    const Axis& a = g.axes[i];
    const bool folds = g.groups == 1 && a.dilation == 1 && a.kernel >= a.stride;
    positions *= blocks.emplace_back(folds ? a.stride : 1);
  }
  if (g.in_channels < kChannelTile || positions >= kLargeStride) return blocks;
  // Whole strides along the last axis are channels already, so that much costs no copy. It does
  // cost the zero taps that align the windows with them.
  const Axis& a = g.axes[kMaxRank - 1];
  const int64_t taps = round_up(a.kernel, a.stride);
  const int64_t shift = (a.stride - a.pad_low % a.stride) % a.stride;
  const bool is_free =
      a.input % a.stride == 0 && shift + a.kernel <= taps && taps <= kMostTapGrowth * a.kernel;
  std::fill(blocks.begin(), blocks.end() - is_free, 1);
  return blocks;
}

// Copying x's windows then moves less than transposing the kernel and its gradient for cuDNN. In a
// model, XLA merges those transpositions with the kernel's casts.
bool is_bound_by_kernel(const Pass& pass, Destination to) {
  const Geometry& g = pass.geometry;
  const int64_t bytes = g.kernel_size() * size_of(pass.dtype);
  auto is_short = [](const Axis& a) { return a.kernel <= kMostCopiedTaps; };
  return to.platform == Platform::kCuda && !to.in_model && g.groups == 1 &&
         bytes >= kLeastBindingBytes &&
         kLeastOutputsPerWindow * pass.samples_per_instance() * g.output_positions() <=
             g.out_channels &&
         std::all_of(g.axes, g.axes + kMaxRank, is_short);
}

bool beats_upsampling(const Pass& pass) {
  const Geometry& g = pass.geometry;
  bool beats = g.groups == 1 && pass.batch * g.output_positions() >= kLeastUpsampledPositions;
  for (int64_t channels : {g.in_channels, g.out_channels})
    beats &= channels >= kLeastUpsampledChannels && channels % kChannelTile == 0;
  for (const Axis& a : g.axes) beats &= a.stride <= kMostUpsampling;
  return beats;
}

// The least time for the forward pass of so many samples, if it moves `more` bytes of each as well.
double microseconds(const Geometry& g, DType dtype, double samples, double more = 0) {
  const double bytes = double(g.input_size() + g.output_size()) * size_of(dtype) + more;
  const double products = double(g.kernel_size()) * g.output_positions();
  return samples * greater(bytes / kBytesPerMicrosecond, products / kProductsPerMicrosecond);
}

bool is_captured(const Problem& p, bool in_model) {
  const bool has_neighbours = in_model && !p.epilogue.activates();
  const double samples = double(p.batch) * (has_neighbours ? kWorkPerCallInModel : 1);
  return microseconds(p.geometry, p.dtype, samples) < kLeastUncapturedMicroseconds;
}

// Whether an engine that is likely to get the pass does its epilogue.
bool is_absorbed(const Pass& pass, const Candidates& candidates) {
  const auto& tuned = candidates.tuned;
  return pass.epilogue && std::any_of(tuned.begin(), tuned.end(), [&](const Engine* engine) {
           return (engine == tuned[0] || leads(engine, pass) || pass.epilogue.scale) &&
                  engine->absorbs(pass);
         });
}

bool adds_residual(Pass pass) {
  pass.epilogue.residual.exists = true;
  return is_absorbed(pass, candidates_for(pass, Platform::kCuda));
}

bool takes_expression(Pass pass) {
  pass.epilogue.program.size = 1;
  return pass.geometry.is_depthwise() || is_absorbed(pass, candidates_for(pass, Platform::kCuda));
}

// The sum of the parts before it is written and read back. Arithmetic hides at most half of that.
double bytes_apart(const Pass& pass) {
  const Geometry& g = pass.geometry;
  if (g.in_channels < kLeastPartChannels || g.in_channels % kChannelTile) return INFINITY;
  const double y = double(g.output_size()) * size_of(pass.dtype);
  const double slower =
      microseconds(g, pass.dtype, pass.batch, 2 * y) - microseconds(g, pass.dtype, pass.batch);
  return greater(slower * kBytesPerMicrosecond, pass.batch * y) +
         kLaunchMicroseconds * kBytesPerMicrosecond + 2.0 * g.kernel_size() * size_of(pass.dtype);
}

CallPlan plan_workspace(const Problem& p, Platform platform) {
  CallPlan plan;
  for (const Step& step : steps_of(p)) {
    const Candidates candidates = candidates_for(step.pass, platform);
    for (const Engine* engine : candidates.tuned)
      plan.use(engine->name, engine->workspace(step.pass));
    if (candidates.fallback)
      plan.workspace = plan.workspace | candidates.fallback->workspace(step.pass);
    plan.absorbs_stages = !p.epilogue || is_absorbed(step.pass, candidates);
    if (!candidates.tuned.empty()) {
      const auto& tuned = candidates.tuned;
      const bool is_slow = tuned[0]->priority(step.pass) == Priority::kSlow;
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
  if (!p.backward) return plan;
  // An expression's kernel makes dz and all sums in one pass, where XLA takes several.
  plan.absorbs_stages = p.epilogue.program.size || (!p.epilogue.activates() && !p.dbias);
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
  if (candidates.fallback && std::any_of(engines.begin(), engines.end(), may_disappoint))
    engines.push_back(candidates.fallback);
  return engines;
}

// As a kernel of its own. Even where cuDNN can absorb it, a bare plan may be faster.
bool may_run_epilogue(const Problem& p, Platform platform) {
  if (p.backward) return p.epilogue.activates() || p.dbias;
  const Pass pass = steps_of(p).front().pass;
  const auto engines = likely_to_run(pass, platform);
  auto may_leave = [&](const Engine* e) {
    return !pass.epilogue || is_opaque(e) || !e->absorbs(pass);
  };
  return p.epilogue && std::any_of(engines.begin(), engines.end(), may_leave);
}

// Rewrites are chosen for a GPU, since a traced program may be lowered for any platform.
void choose_rewrite(Form& form, const Pass& pass, bool on_gpu) {
  const Geometry& g = pass.geometry;
  const bool is_folded =
      (on_gpu && form.planar && g.groups == 1) ||
      leads_throughout(pass, Platform::kCuda, [](const Engine* e) { return e->folds; });
  form.rewrite = rewrite_of_dilation(pass, g.is_depthwise() && g.groups > 1);
  const int64_t x_channels = pass.writes == Writes::kInput ? g.out_channels : g.in_channels;
  if (1 < g.groups && g.groups == x_channels && !g.is_depthwise() && !(on_gpu && is_folded))
    form.rewrite = "repeat channels";

  form.blocks = blocks_of(g);
  int64_t channels = g.in_channels;
  for (int64_t block : form.blocks) channels *= block;
  const bool is_large_product = channels >= kLargeDepth && g.out_channels >= kLargeColumns;
  // A lone 16-bit element cannot be copied to shared memory without passing through a register.
  const bool is_odd = !form.planar && g.in_channels * size_of(pass.dtype) % 4;
  if (is_folded && !is_large_product && !is_odd)
    form.blocks.assign(g.rank, 1), channels = g.in_channels;
  if (channels == g.in_channels) return;
  form.rewrite = "space to depth",
  form.spare_channels = round_up(channels, kChannelTile) - channels;
}

}  // namespace

Form form_for(Pass pass, Destination to) {
  Geometry& g = pass.geometry;
  g.layout = KernelLayout::kKio;
  const bool on_gpu = to.platform == Platform::kCuda;
  Form form{};
  if (pass.writes == Writes::kOutput && is_bound_by_kernel(pass, to)) {
    form.layout = KernelLayout::kKio, form.bytes_apart = INFINITY, form.is_matrix_product = true;
    return form;
  }
  // In a model, the layers around it run channels last on a GPU, and XLA cancels the transposes.
  form.planar = g.planar && (on_gpu ? !to.in_model : g.groups > 1) &&
                leads_throughout(pass, to.platform, [](const Engine*) { return true; });
  g.planar = false;
  form.beats_upsampling = on_gpu && beats_upsampling(pass);
  choose_rewrite(form, pass, on_gpu);
  if (form.planar && on_gpu && form.rewrite != "space to depth") form.rewrite = "";

  // cuDNN wants a kernel's output channels first, which costs transposing it and its gradient.
  if (pass.instances > 1) pass.writes = Writes::kKernel;
  const bool is_kio = !on_gpu || (g.is_depthwise() && g.groups > 1) || leads_with_kio(pass);
  g.layout = form.layout = is_kio ? KernelLayout::kKio : KernelLayout::kOki;

  const int64_t y = pass.writes == Writes::kInput ? g.input_size() : g.output_size();
  const bool outweighs_kernel = pass.batch * y >= kLeastOutputsPerWeight * g.kernel_size();
  form.takes_expression = on_gpu && pass.writes != Writes::kKernel && takes_expression(pass);
  const bool adds = on_gpu && pass.writes == Writes::kOutput && adds_residual(pass);
  form.beats_adding = adds && outweighs_kernel && form.rewrite.empty();
  form.bytes_apart = adds ? bytes_apart(pass) : INFINITY;
  return form;
}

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
  if (p.epilogue.program.size && (!epilogue_source || !jit::is_available()))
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

const Engine* whole_call_engine(const Problem& p, Platform platform) {
  const std::vector<Step> steps = steps_of(p);
  if (steps.empty()) return nullptr;
  // This runs for every call, and wording a refusal is slow, so the others are asked last.
  auto takes_first = [&](const Engine* engine) { return takes(engine, steps.front().pass); };
  const auto& engines = backend_for(platform).engines;
  const auto found = std::find_if(engines.begin(), engines.end(), [&](const Engine* engine) {
    return engine->whole_calls && takes_first(engine);
  });
  if (found == engines.end() || std::any_of(engines.begin(), found, takes_first)) return nullptr;
  const bool is_best = std::all_of(steps.begin(), steps.end(),
                                   [&](const Step& step) { return leads(*found, step.pass); });
  return is_best && (*found)->whole_calls->takes(p) ? *found : nullptr;
}

std::vector<Step> steps_of(const Problem& p, const void* z) {
  std::vector<Step> steps;
  auto add = [&](const char* name, Writes writes, const void* x, const Parameter& kernel) {
    Tensors tensors{const_cast<void*>(x), kernel.data, const_cast<void*>(z)};
    if (p.transposed) std::swap(tensors.input, tensors.output);
    steps.push_back(
        {name, {writes, p.geometry, p.dtype, p.batch, kernel.instances, p.numerics}, tensors});
  };
  if (!p.backward || p.recomputes_activation())
    add("forward", p.transposed ? Writes::kInput : Writes::kOutput, p.x, p.w);
  if (const int64_t samples = p.w.samples_per_instance;
      !p.backward && p.epilogue.samples_sharing(samples) == samples)
    steps[0].pass.epilogue = steps[0].tensors.epilogue = p.epilogue;
  if (p.dx) add("input-gradient", p.transposed ? Writes::kOutput : Writes::kInput, p.dx.data, p.w);
  if (p.dw) add("kernel-gradient", Writes::kKernel, p.x, p.dw);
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

Candidates candidates_for(const Pass& pass, Platform platform) {
  Candidates candidates;
  auto is_taken_by = [&](const Engine* engine) {
    if (!engine->has_layout(pass)) return false;
    const std::string refusal = engine->refusal(pass), entry = concat(engine->name, ": ", refusal);
    if (!refusal.empty() && candidates.refusals.find(entry) == std::string::npos)
      candidates.refusals += (candidates.refusals.empty() ? "" : "; ") + entry;
    return refusal.empty();
  };
  const Backend& backend = backend_for(platform);
  std::multimap<Priority, const Engine*> ranked;
  for (const Engine* engine : backend.engines) {
    if (is_taken_by(engine)) ranked.emplace(engine->priority(pass), engine);
  }
  const Priority worst_timed =
      ranked.count(Priority::kExclusive) ? Priority::kExclusive : Priority::kRivals;
  const auto& tuned = candidates.tuned;
  for (const auto& [priority, engine] : ranked) {
    const bool is_tuned =
        candidates.tuned.empty() || (priority != Priority::kExclusive && priority <= worst_timed);
    if (is_tuned)
      candidates.tuned.push_back(engine);
    else if (engine->estimate && std::any_of(tuned.begin(), tuned.end(), is_opaque))
      candidates.fallback = engine;
    else
      candidates.backups.push_back(engine);
  }
  if (is_taken_by(backend.reference)) candidates.last_resort = backend.reference;
  return candidates;
}

}  // namespace jaxconv::conv
