// The depthwise engine on the GPU: turns passes, and whole calls, into tasks for its one kernel.
#include <climits>
#include <map>
#include <mutex>

#include "conv/depthwise/kernel.h"

namespace jaxconv::conv {
namespace depthwise {
namespace {

// Up to this many taps, gating dy on the chip costs less than another pass over memory.
constexpr int kMostGatedTaps = 64;
constexpr size_t kMostCachedTilings = 4096;

// Choosing a tiling takes longer than a launch, so it is remembered.
std::optional<Tiling> cached_tiling(const Task& task, const cuda::Device& device,
                                    int64_t workspace) {
  static std::mutex mutex;
  static auto& cache = *new std::map<Shape, std::optional<Tiling>>;
  Shape key = task.geometry.key();
  key.insert(key.end(), {int(task.dtype), task.batch, task.toward_output, task.gathers,
                         task.recomputes(), task.kernel.instances, task.kernel_gradient.instances,
                         task.bias.instances, task.bias_gradient.instances, device.multiprocessors,
                         device.shared_bytes, workspace});
  const std::lock_guard lock(mutex);
  if (cache.size() >= kMostCachedTilings) cache.clear();
  const auto [entry, is_new] = cache.try_emplace(std::move(key));
  if (is_new) entry->second = choose_tiling(task, device, workspace);
  return entry->second;
}

std::optional<Tiling> nominal_tiling(const Task& task) {
  return refusal(task).empty() ? cached_tiling(task, cuda::kNominalDevice, INT64_MAX)
                               : std::nullopt;
}

WorkspaceSize workspace_of(const Task& task) {
  const Tiling tiling = *nominal_tiling(task);
  // A symbolic batch is sized as one sample, and more may need a row of partial sums each.
  const int64_t row = sizeof(float) * (task.kernel_gradient.size + task.bias_gradient.size);
  const int64_t bytes = workspace_bytes(task, tiling);
  return task.batch == 1 ? WorkspaceSize{bytes, row} : WorkspaceSize{bytes, 0};
}

Task task_of(const Pass& pass, const Tensors& tensors) {
  const bool forward = pass.writes == Writes::kOutput, gathers = pass.writes != Writes::kKernel;
  Task task{pass.geometry, pass.dtype,
            pass.batch,    forward,
            gathers,       forward ? tensors.input : tensors.output,
            tensors.input, forward ? tensors.output : tensors.input};
  (gathers ? task.kernel : task.kernel_gradient) = pass.kernel(tensors.kernel);
  return task;
}

// Gating needs every position of dy to be in some tile, as it is in an ordinary unstrided conv.
bool can_gate(const Problem& p) {
  for (const Axis& a : p.geometry.axes) {
    if (a.stride > 1 || a.input < a.dilation ||
        greater(a.pad_low, a.pad_high) > (a.kernel - 1) * a.dilation)
      return false;
  }
  return !p.transposed && p.geometry.taps() <= kMostGatedTaps &&
         p.has_saved == (p.activation == Activation::kRelu);
}

// None if the engine cannot do the whole call.
std::vector<Task> tasks_of(const Problem& p) {
  Task task{p.geometry,
            p.dtype,
            p.batch,
            p.backward == p.transposed,
            !p.backward || p.wants_dx,
            p.backward ? p.dy : p.x,
            p.x,
            p.backward ? p.dx : p.y,
            p.w,
            p.dw,
            p.bias,
            p.dbias,
            p.activation,
            p.backward && (p.activation != Activation::kNone || p.dbias),
            p.saved};
  if (p.backward && !task.recomputes()) task.bias = {};
  if (task.gated ? !can_gate(p) : !p.backward && p.has_saved) return {};
  const std::optional<Tiling> tiling = nominal_tiling(task);
  if (tiling && tiling->tap_groups == 1) return {task};
  if (task.gated || !task.gathers || !task.kernel_gradient)
    return tiling && !task.gated ? std::vector{task} : std::vector<Task>{};
  // The taps are spread over blocks, so the two gradients have no tiles in common.
  Task other = task;
  task.kernel_gradient = {};
  other.gathers = false;
  if (!nominal_tiling(task) || !nominal_tiling(other)) return {};
  return {task, other};
}

std::optional<WorkspaceSize> fused_workspace(const Problem& p) {
  std::optional<WorkspaceSize> size;
  for (const Task& task : tasks_of(p)) size = size.value_or(WorkspaceSize{}) | workspace_of(task);
  return size;
}

bool run_fused(const Problem& p, Workspace workspace, const Context& context) {
  const std::vector<Task> tasks = tasks_of(p);
  for (const Task& task : tasks) {
    const std::optional<Tiling> tiling =
        cached_tiling(task, cuda::current_device(), workspace.bytes());
    if (!tiling) return false;
    run_tiled(task, *tiling, workspace, context);
  }
  return !tasks.empty();
}

std::string pass_refusal(const Pass& pass) {
  const Task task = task_of(pass, {});
  if (std::string reason = refusal(task); !reason.empty()) return reason;
  return nominal_tiling(task) ? "" : "the taps do not fit in shared memory";
}

std::vector<Plan> plans(const Pass& pass, int64_t workspace, int) {
  const std::optional<Tiling> tiling =
      cached_tiling(task_of(pass, {}), cuda::current_device(), workspace);
  if (!tiling) return {};
  return {{"depthwise",
           [pass, tiling](const Tensors& tensors, Workspace workspace, const Context& context) {
             run_tiled(task_of(pass, tensors), *tiling, workspace, context);
           }}};
}

constexpr Fusion kFusion{fused_workspace, run_fused};

}  // namespace
}  // namespace depthwise

extern const Engine kCudaDepthwiseEngine{
    "depthwise",
    depthwise::pass_refusal,
    [](const Pass& pass) { return depthwise::workspace_of(depthwise::task_of(pass, {})); },
    depthwise::plans,
    /*unrivalled=*/true,
    &depthwise::kFusion};

}  // namespace jaxconv::conv
