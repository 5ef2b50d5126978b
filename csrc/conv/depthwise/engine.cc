// The depthwise engine on the GPU: it turns passes, and whole calls, into tasks for its kernels.
#include <climits>
#include <map>
#include <mutex>

#include "conv/costs.h"
#include "conv/depthwise/streamed/kernel.h"

namespace jaxconv::conv {
namespace depthwise {
namespace {

constexpr size_t kMostCachedSchedules = 4096;

Task task_of(const Pass& pass, const Tensors& tensors) {
  const bool forward = pass.writes == Writes::kOutput, gathers = pass.writes != Writes::kKernel;
  Task task{{gathers, forward ? tensors.input : tensors.output, tensors.input,
             forward ? tensors.output : tensors.input},
            pass.geometry,
            pass.dtype,
            pass.batch,
            forward};
  (gathers ? task.kernel : task.kernel_gradient) = pass.kernel(tensors.kernel);
  return task;
}

Task task_of(const Problem& p) {
  const bool gated = p.backward && (p.epilogue.activates() || p.dbias);
  Task task{{!p.backward || p.dx, p.backward ? p.dy : p.x, p.x, p.backward ? p.dx.data : p.y, p.w,
             p.dw, p.epilogue, p.dbias, gated},
            p.geometry,
            p.dtype,
            p.batch,
            p.backward == p.transposed};
  if (p.backward && !task.recomputes()) task.epilogue.bias = {};
  task.neighbours = p.dx ? p.dx_neighbours : p.neighbours;
  return task;
}

using streamed::Schedule;

std::optional<Schedule> first_schedule(const Task& task, const cuda::Device& device,
                                       int64_t workspace) {
  if (!task.refusal().empty() || !jit::is_available()) return {};
  for (const streamed::Stencil& stencil : streamed::stencils_for(task)) {
    if (const auto schedule = choose_schedule(task, stencil, device, workspace)) return schedule;
  }
  return {};
}

// Choosing takes longer than a launch, so it is remembered.
std::optional<Schedule> schedule_of(const Task& task, int64_t workspace = INT64_MAX) {
  const cuda::Device device = cuda::planning_device();
  static std::mutex mutex;
  static auto& cache = *new std::map<Shape, std::optional<Schedule>>;
  Shape key = task.geometry.key();
  key.insert(key.end(),
             {int(task.dtype), task.batch, task.toward_output, task.gathers, task.gated,
              task.differentiates, task.epilogue.stages(), task.neighbour_stages(),
              task.neighbour_floats(), task.samples_per_segment(), task.kernel.instances,
              task.kernel_gradient.instances, task.bias_gradient.instances, device.multiprocessors,
              device.shared_bytes, workspace, jit::is_available()});
  const std::lock_guard lock(mutex);
  if (cache.size() >= kMostCachedSchedules) cache.clear();
  const auto [entry, is_new] = cache.try_emplace(std::move(key));
  if (is_new) entry->second = first_schedule(task, device, workspace);
  return entry->second;
}

const char* name_of(const Schedule& schedule) {
  return schedule.stencil.is_tensor() ? "depthwise-tensor" : "depthwise-scalar";
}

WorkspaceSize workspace_of(const Task& task) {
  const int64_t rows = schedule_of(task)->rows_of_sums();
  if (task.batch > 1) return {task.partial_sum_bytes(rows), 0};
  // A symbolic batch is sized as one sample, and more may need as many partial sums each.
  return {0,
          int64_t(rows * sizeof(float) *
                  (task.kernel_gradient.size + task.bias_gradient.size + task.neighbour_floats()))};
}

// One task, or one for each gradient. None if the kernels cannot do that.
std::vector<Task> whole_or_split(const Task& whole) {
  if (schedule_of(whole)) return {whole};
  Task gather = whole, correlate = whole;
  gather.kernel_gradient = gather.bias_gradient = {};
  correlate.gathers = false, correlate.neighbours = {whole.neighbours.prologue};
  const bool splits = whole.gathers && (whole.kernel_gradient || whole.bias_gradient) &&
                      !whole.recomputes() && schedule_of(gather) && schedule_of(correlate);
  return splits ? std::vector{gather, correlate} : std::vector<Task>{};
}

// None if the kernels cannot do the call. If the first differentiates, it writes `dz`.
std::vector<Task> tasks_of(const Problem& p, void* dz = nullptr) {
  constexpr int kKnown = Epilogue::kBias | Epilogue::kActivation | Epilogue::kExpression;
  const int more = p.backward ? Epilogue::kPreactivation : Epilogue::kOffset | Epilogue::kScale;
  if (!p.epilogue.has_only(kKnown | more) || p.epilogue_gradient_count() > bool(p.dbias)) return {};
  if (p.neighbours &&
      (p.transposed || p.dx_neighbours.activated || p.neighbours.prologue.normalises))
    return {};
  std::vector<Task> tasks = whole_or_split(task_of(p));
  if (!tasks.empty() || !p.recomputes_activation()) return tasks;

  // Recomputing the activation's input over a window's halo would cost more than writing dz.
  Problem forward = p, rest = p;
  forward.backward = false, forward.y = dz, forward.dw = forward.dbias = {};
  rest.dy = dz, rest.epilogue = {};
  Task first = task_of(forward);
  first.differentiates = true, first.dy = p.dy;
  if (schedule_of(first)) tasks = whole_or_split(task_of(rest));
  if (!tasks.empty()) tasks.insert(tasks.begin(), first);
  return tasks;
}

CallPlan plan_whole(const Problem& p) {
  const std::vector<Task> tasks = tasks_of(p);
  CallPlan plan;
  for (const Task& task : tasks) {
    const Schedule schedule = *schedule_of(task);
    plan.use(name_of(schedule), workspace_of(task));
    plan.kernels.push_back(source_of(task, schedule.stencil));
  }
  if (tasks[0].differentiates)
    plan.workspace = WorkspaceSize{0, p.dz_bytes_per_sample()} + plan.workspace;
  return plan;
}

bool run_whole(const Problem& p, Workspace workspace, const Context& context) {
  std::vector<Task> tasks = tasks_of(p);
  if (!tasks.empty() && tasks[0].differentiates) {
    const int64_t bytes = p.batch * p.dz_bytes_per_sample();
    if (bytes > workspace.bytes()) return false;
    tasks = tasks_of(p, workspace.take(bytes));
  }
  for (const Task& task : tasks) {
    const std::optional<Schedule> schedule = schedule_of(task, workspace.bytes());
    if (!schedule) return false;
    run(task, *schedule, workspace, context);
  }
  return !tasks.empty();
}

std::string refusal(const Pass& pass) {
  const Task task = task_of(pass, {});
  if (std::string reason = task.refusal(); !reason.empty()) return reason;
  if (!jit::is_available()) return "needs NVRTC";
  return schedule_of(task) ? "" : "no streamed kernel takes this window on these channels";
}

// Memory bounds it, unless it has too many taps to do without tensor cores, or too few channels to
// fill its threads with.
double estimate(const Pass& pass) {
  constexpr int kLeastPositionBytes = 32, kMostScalarTaps = 49, kSlowdown = 8;
  const Geometry& g = pass.geometry;
  const bool is_heavy = size_of(pass.dtype) == 2 && g.taps() > kMostScalarTaps &&
                        !schedule_of(task_of(pass, {}))->stencil.is_tensor();
  const bool is_thin = g.groups * size_of(pass.dtype) < kLeastPositionBytes;
  return is_heavy || is_thin ? kSlowdown * (least_cost(pass) + kLaunchMicroseconds)
                             : least_cost(pass);
}

// Their instructions delay a thread's copies, and a last kernel adds up their sums.
double cost_of_neighbours(const Problem& p) {
  constexpr double kForMoments = 6, kForSums = 5;
  // The tensor kernel has few warps, and all of them wait for each step's prologue.
  constexpr double kScalarRate = 5e7, kTensorRate = 1.3e7;  // instructions in a microsecond
  const double rate = schedule_of(tasks_of(p)[0])->stencil.is_tensor() ? kTensorRate : kScalarRate;
  const Neighbours n = task_of(p).neighbours;
  const Geometry& g = p.geometry;
  const double value = n.prologue ? 4 + instructions_of(n.prologue.program, false) : 0;
  const double gradient = n.x ? kForSums + instructions_of(n.prologue.derivative, true) : 0;
  const double instructions = g.input_size() * ((!p.backward || p.dw) * value + gradient) +
                              g.output_size() * bool(n.moments) * kForMoments;
  const double bytes = g.input_size() * size_of(p.dtype) * ((n.x && !p.dw) + bool(n.dskip));
  return p.batch * (instructions / rate + bytes / kBytesPerMicrosecond) +
         bool(n.moments) * kLaunchMicroseconds;
}

WorkspaceSize workspace(const Pass& pass) { return workspace_of(task_of(pass, {})); }

std::vector<Plan> plans(const Pass& pass, int64_t workspace, int) {
  const auto schedule = schedule_of(task_of(pass, {}), workspace);
  if (!schedule) return {};
  return {{name_of(*schedule),
           [pass, schedule](const Tensors& tensors, Workspace workspace, const Context& context) {
             run(task_of(pass, tensors), *schedule, workspace, context);
           }}};
}

constexpr WholeCalls kWholeCalls{[](const Problem& p) { return !tasks_of(p).empty(); }, plan_whole,
                                 run_whole, cost_of_neighbours};

}  // namespace
}  // namespace depthwise

extern const Engine kDepthwiseEngine{.name = "depthwise",
                                     .refusal = depthwise::refusal,
                                     .workspace = depthwise::workspace,
                                     .plans = depthwise::plans,
                                     .estimate = depthwise::estimate,
                                     .takes_padding_modes = true,
                                     .whole_calls = &depthwise::kWholeCalls};

}  // namespace jaxconv::conv
