#include "conv/planner.h"

#include "conv/backend.h"

namespace jaxconv::conv {
namespace {

// Tensor cores take channels in multiples of this. Fewer leave them mostly idle.
constexpr int kChannelTile = 8;
// From this many positions per stride, cuDNN's strided kernels lose to a copy and a dense one.
constexpr int kLargeStride = 16;
// The depthwise kernels take this many positions of a line at once.
constexpr int kLeastLine = 16;
// Below this, a dilated line's halo is a small part of the implicit-GEMM engine's tiles.
constexpr int kLargeDilation = 16;
// Transposed convolutions keep up with ordinary ones only on whole tiles, and with small strides.
// The summed kernel is larger too: moving it costs what the products of 250 positions save.
constexpr int kLeastUpsampledChannels = 32, kMostUpsampling = 2, kLeastUpsampledPositions = 512;
// Whenever a buffer has moved, XLA updates a whole CUDA graph on the host before any of it runs. A
// call that stays out of graphs cuts a step into shorter ones, which hides that. It costs the host
// more, so it must keep the GPU busy meanwhile: an H100 for 45 µs, by its bytes or its arithmetic.
constexpr double kLeastUncapturedBytes = 135e6, kLeastUncapturedProducts = 18e9;
// In a model, the layers around it also keep the GPU busy, and they make the graphs much longer.
constexpr int kWorkPerCallInModel = 4;

bool takes(const Engine* engine, const Pass& pass) {
  return engine->planar == pass.geometry.planar && engine->refusal(pass).empty();
}

template <class Test>
bool any_engine(Platform platform, Test&& test) {
  const auto& engines = backend_for(platform).engines;
  return std::any_of(engines.begin(), engines.end(), test);
}

bool leads_with_kio(const Pass& pass, Platform platform) {
  return any_engine(
      platform, [&](const Engine* e) { return e->takes_kio && e->leads(pass) && takes(e, pass); });
}

const char* rewrite_of_dilation(const Pass& pass, bool is_depthwise) {
  const Axis& a = pass.geometry.axes[kMaxRank - 1];
  bool applies = pass.writes == Writes::kOutput && pass.geometry.rank == 1 && a.stride == 1;
  for (int64_t n : {a.input, a.pad_low, a.pad_high}) applies &= n >= 0 && n % a.dilation == 0;
  if (!applies || a.dilation == 1) return "";
  if (is_depthwise) return a.input >= kLeastLine * a.dilation ? "to channels" : "";
  // cuDNN's kernels for Hopper take only small dilations.
  const bool pays = a.dilation >= kLargeDilation || !leads_with_kio(pass, Platform::kCuda);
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
  // Whole windows along the last axis are channels already, so that much costs no copy.
  const Axis& a = g.axes[kMaxRank - 1];
  const bool is_free = a.kernel == a.stride && a.pad_low % a.stride == 0 && a.input % a.stride == 0;
  std::fill(blocks.begin(), blocks.end() - is_free, 1);
  return blocks;
}

bool beats_upsampling(const Pass& pass) {
  const Geometry& g = pass.geometry;
  bool beats = g.groups == 1 && pass.batch * g.output_positions() >= kLeastUpsampledPositions;
  for (int64_t channels : {g.in_channels, g.out_channels})
    beats &= channels >= kLeastUpsampledChannels && channels % kChannelTile == 0;
  for (const Axis& a : g.axes) beats &= a.stride <= kMostUpsampling;
  return beats;
}

bool is_captured(const Problem& p, bool in_model) {
  const Geometry& g = p.geometry;
  const double samples = double(p.batch) * (in_model ? kWorkPerCallInModel : 1);
  return samples * (g.input_size() + g.output_size()) * size_of(p.dtype) < kLeastUncapturedBytes &&
         samples * g.kernel_size() * g.output_positions() < kLeastUncapturedProducts;
}

CallPlan plan_steps(const Problem& p, Platform platform) {
  CallPlan plan;
  for (const Step& step : steps_of(p)) {
    const Candidates candidates = candidates_for(step.pass, platform);
    bool is_absorbed = false;
    for (const Engine* engine : candidates.tuned) {
      plan.use(engine->name, engine->workspace(step.pass));
      is_absorbed |= step.pass.epilogue && engine->leads(step.pass) && engine->absorbs(step.pass);
    }
    plan.absorbs_stages = !p.epilogue || is_absorbed;
    if (!candidates.tuned.empty()) continue;
    if (!candidates.last_resort) return {{}, candidates.refusals};
    plan.reason = candidates.refusals;
    plan.use(candidates.last_resort->name, {});
  }
  if (!p.backward) return plan;
  plan.absorbs_stages = !p.epilogue.activates() && !p.dbias;
  const Problem rest = after_epilogue(p);
  if (const Engine* engine = whole_call_engine(rest, platform)) {
    const CallPlan whole = engine->whole_calls->plan(rest);
    plan.use(engine->name, whole.workspace);
    plan.kernels = whole.kernels;
  }
  plan.workspace = plan.workspace | backend_for(platform).start_backward_workspace(p);
  if (const int64_t dz = dz_bytes_per_sample(p))
    plan.workspace = WorkspaceSize{0, dz} + plan.workspace;
  return plan;
}

}  // namespace

Form form_for(Pass pass, Destination to) {
  Geometry& g = pass.geometry;
  g.layout = KernelLayout::kKio;
  const bool is_depthwise = g.is_depthwise() && g.groups > 1,
             on_gpu = to.platform == Platform::kCuda;
  Form form{};
  // In a model, the layers around it run channels last on a GPU, and XLA cancels the transposes.
  form.planar = g.planar && is_depthwise && !(on_gpu && to.in_model) &&
                any_engine(to.platform, [&](const Engine* engine) { return takes(engine, pass); });
  g.planar = false;
  form.beats_upsampling = on_gpu && beats_upsampling(pass);

  // Rewrites are chosen for a GPU, since a traced program may be lowered for any platform.
  form.rewrite = rewrite_of_dilation(pass, is_depthwise);
  form.blocks = blocks_of(g);
  int64_t channels = g.in_channels;
  for (int64_t block : form.blocks) channels *= block;
  form.spare_channels = round_up(channels, kChannelTile) - channels;
  if (channels > g.in_channels) form.rewrite = "space to depth";

  // cuDNN wants a kernel's output channels first, which costs transposing it and its gradient.
  if (pass.instances > 1) pass.writes = Writes::kKernel;
  const bool is_kio = is_depthwise || leads_with_kio(pass, to.platform);
  form.layout = is_kio ? KernelLayout::kKio : KernelLayout::kOki;
  return form;
}

CallPlan plan_call(const Problem& p, Destination to) {
  const Engine* engine = whole_call_engine(p, to.platform);
  CallPlan plan = engine ? engine->whole_calls->plan(p) : plan_steps(p, to.platform);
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
  return (*found)->whole_calls->takes(p) ? *found : nullptr;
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
  const int64_t biases = p.epilogue.bias.instances;
  if (!p.backward && (biases <= 1 || biases == p.w.instances))
    steps[0].pass.epilogue = steps[0].tensors.epilogue = p.epilogue;
  if (p.dx) add("input-gradient", p.transposed ? Writes::kOutput : Writes::kInput, p.dx.data, p.w);
  if (p.dw) add("kernel-gradient", Writes::kKernel, p.x, p.dw);
  return steps;
}

int64_t dz_bytes_per_sample(const Problem& p) {
  if (!p.backward || !p.epilogue.activates()) return 0;
  return p.y_positions() * p.y_channels() * size_of(p.dtype);
}

Problem after_epilogue(Problem p, const void* dz) {
  if (p.epilogue.activates()) p.dy = dz;
  p.epilogue = {};
  p.dbias = {};
  return p;
}

Candidates candidates_for(const Pass& pass, Platform platform) {
  Candidates candidates;
  auto is_taken_by = [&](const Engine* engine) {
    if (engine->planar != pass.geometry.planar) return false;
    const std::string refusal = engine->refusal(pass);
    if (refusal.empty()) return true;
    candidates.refusals +=
        concat(candidates.refusals.empty() ? "" : "; ", engine->name, ": ", refusal);
    return false;
  };
  const Backend& backend = backend_for(platform);
  for (const Engine* engine : backend.engines) {
    if (!is_taken_by(engine)) continue;
    candidates.tuned.push_back(engine);
    if (engine->unrivalled) break;
  }
  std::stable_partition(candidates.tuned.begin(), candidates.tuned.end(),
                        [&](const Engine* engine) { return engine->leads(pass); });
  if (is_taken_by(backend.reference)) candidates.last_resort = backend.reference;
  return candidates;
}

}  // namespace jaxconv::conv
