// The depthwise engines on the GPU: they turn passes, and whole calls, into tasks for their kernel.
#include <climits>
#include <map>
#include <mutex>

#include "conv/depthwise/streamed/kernel.h"
#include "conv/depthwise/tiled/kernel.h"

namespace jaxconv::conv {
namespace depthwise {
namespace {

constexpr size_t kMostCachedLayouts = 4096;

Task task_of(const Pass& pass, const Tensors& tensors) {
  const bool forward = pass.writes == Writes::kOutput, gathers = pass.writes != Writes::kKernel;
  Task task{pass.geometry, pass.dtype,
            pass.batch,    forward,
            gathers,       forward ? tensors.input : tensors.output,
            tensors.input, forward ? tensors.output : tensors.input};
  (gathers ? task.kernel : task.kernel_gradient) = pass.kernel(tensors.kernel);
  return task;
}

Task task_of(const Problem& p) {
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
  return task;
}

// A Layout is how the kernel cuts up a task. Its namespace has the function that runs it.
template <class Layout, auto kRefusal, auto kChoose>
struct Driver {
  // Choosing takes longer than a launch, so it is remembered.
  static std::optional<Layout> layout(const Task& task, const cuda::Device& device,
                                      int64_t workspace) {
    static std::mutex mutex;
    static auto& cache = *new std::map<Shape, std::optional<Layout>>;
    Shape key = task.geometry.key();
    key.insert(key.end(),
               {int(task.dtype), task.batch, task.toward_output, task.gathers, task.gated,
                int(task.activation), task.kernel.instances, task.kernel_gradient.instances,
                task.bias.instances, task.bias_gradient.instances, device.multiprocessors,
                device.shared_bytes, workspace});
    const std::lock_guard lock(mutex);
    if (cache.size() >= kMostCachedLayouts) cache.clear();
    const auto [entry, is_new] = cache.try_emplace(std::move(key));
    if (is_new && kRefusal(task).empty()) entry->second = kChoose(task, device, workspace, {});
    return entry->second;
  }

  static std::optional<Layout> nominal_layout(const Task& task) {
    return layout(task, cuda::kNominalDevice, INT64_MAX);
  }

  static WorkspaceSize workspace_of(const Task& task) {
    // A symbolic batch is sized as one sample, and more may need as many partial sums each.
    const int64_t rows = nominal_layout(task)->rows_of_sums();
    if (task.batch > 1) return {task.partial_sum_bytes(rows), 0};
    return {0,
            int64_t(rows * sizeof(float) * (task.kernel_gradient.size + task.bias_gradient.size))};
  }

  // None if the kernel cannot do the whole call.
  static std::vector<Task> tasks_of(const Problem& p) {
    if (p.has_saved != (p.backward && p.activation == Activation::kRelu)) return {};
    Task task = task_of(p), other = task;
    if (nominal_layout(task)) return {task};
    if (!task.gathers || !task.kernel_gradient || task.activation != Activation::kNone) return {};
    task.kernel_gradient = task.bias_gradient = {};
    task.gated = other.gathers = false;
    if (!nominal_layout(task) || !nominal_layout(other)) return {};
    return {task, other};
  }

  static std::optional<WorkspaceSize> fused_workspace(const Problem& p) {
    std::optional<WorkspaceSize> size;
    for (const Task& task : tasks_of(p)) size = size.value_or(WorkspaceSize{}) | workspace_of(task);
    return size;
  }

  static bool run_fused(const Problem& p, Workspace workspace, const Context& context) {
    const std::vector<Task> tasks = tasks_of(p);
    for (const Task& task : tasks) {
      const std::optional<Layout> chosen = layout(task, cuda::current_device(), workspace.bytes());
      if (!chosen) return false;
      run(task, *chosen, workspace, context);
    }
    return !tasks.empty();
  }

  static std::string refusal(const Pass& pass) {
    const Task task = task_of(pass, {});
    if (std::string reason = kRefusal(task); !reason.empty()) return reason;
    return nominal_layout(task) ? "" : "the taps do not fit in shared memory";
  }

  static WorkspaceSize workspace(const Pass& pass) { return workspace_of(task_of(pass, {})); }

  static std::vector<Plan> plans(const Pass& pass, int64_t workspace, int) {
    const auto chosen = layout(task_of(pass, {}), cuda::current_device(), workspace);
    if (!chosen) return {};
    return {{"depthwise",
             [pass, chosen](const Tensors& tensors, Workspace workspace, const Context& context) {
               run(task_of(pass, tensors), *chosen, workspace, context);
             }}};
  }

  static constexpr Fusion kFusion{fused_workspace, run_fused};

  static constexpr Engine engine(const char* name) {
    return {name, refusal, workspace, plans, /*unrivalled=*/true, &kFusion};
  }
};

using Streamed = Driver<streamed::Schedule, streamed::refusal, streamed::choose_schedule>;
using Tiled = Driver<tiled::Tiling, tiled::refusal, tiled::choose_tiling>;

}  // namespace
}  // namespace depthwise

extern const Engine kStreamedEngine = depthwise::Streamed::engine("streamed");
extern const Engine kTiledEngine = depthwise::Tiled::engine("tiled");

}  // namespace jaxconv::conv
