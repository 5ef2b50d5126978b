// Times plans on scratch buffers. The call's own buffers may hold live data at this stage.
#include "conv/cuda/timing.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "common/cuda/device.h"
#include "common/cuda/numeric.cuh"

namespace jaxconv::conv {
namespace {

// Plans this close to the fastest are timed again, in turns, so that clock drift favours none.
constexpr float kContenderRatio = 1.25f;
constexpr int kRounds = 3;
constexpr float kMicrosecondsPerRound = 600;
constexpr int kMaxLaunchesPerRound = 8;
// The host needs about this long to issue a launch.
constexpr int kNanosecondsPerLaunch = 30000;

// What a separate kernel for the bias and the activation adds to a plan that cannot finish.
constexpr float kFinishMicroseconds = 2, kFinishBytesPerMicrosecond = 1.4e6;

struct Noise {
  Parameter array;
};

// Zeros would flatter a plan: they draw less power, and the clock rises.
__global__ void fill_with_noise(Noise noise) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < noise.array.size;
       i += gridDim.x * blockDim.x) {
    uint32_t hash = uint32_t(i) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    cuda::store_element(noise.array, i, int32_t(hash ^ hash >> 13) * 0x1p-31f);
  }
}

// Holds the stream while the host queues what follows, so that the events see no gaps.
__global__ void hold_stream(int launches) {
  for (int i = 0; i < launches; ++i) __nanosleep(kNanosecondsPerLaunch);
}

class Stopwatch {
 public:
  explicit Stopwatch(const Context& context)
      : context_(context), start_(make_event()), stop_(make_event()) {}

  template <class Launch>
  float microseconds_each(int launches, Launch&& launch) const {
    cuda::launch(hold_stream, {1, 1}, context_, launches + 1);
    cuda::check(cudaEventRecord(start_.get(), cuda::stream_of(context_)), "cudaEventRecord");
    for (int i = 0; i < launches; ++i) launch();
    cuda::check(cudaEventRecord(stop_.get(), cuda::stream_of(context_)), "cudaEventRecord");
    cuda::check(cudaEventSynchronize(stop_.get()), "timing a plan");
    float milliseconds;
    cuda::check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "timing a plan");
    return 1000 * milliseconds / launches;
  }

 private:
  using Event = std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)>;

  static Event make_event() {
    cudaEvent_t event;
    cuda::check(cudaEventCreate(&event), "cudaEventCreate");
    return {event, cudaEventDestroy};
  }

  const Context& context_;
  Event start_, stop_;
};

}  // namespace

std::vector<float> time_plans_on_cuda(const Pass& pass, const std::vector<Plan>& plans,
                                      int64_t workspace_bytes, const Context& context) {
  const Geometry& g = pass.geometry;
  auto bytes = [&](int64_t size) {
    return round_up(size * size_of(pass.dtype), kWorkspaceAlignment);
  };
  const int64_t input = bytes(pass.batch * g.input_size());
  const int64_t kernel = bytes(pass.instances * g.kernel_size());
  const int64_t tensor_bytes = input + kernel + bytes(pass.batch * g.output_size());

  char* scratch = nullptr;
  if (cudaMalloc(&scratch, tensor_bytes + workspace_bytes) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner(scratch, cudaFree);
  cuda::launch(fill_with_noise, {1024, 256}, context,
               Noise{{scratch, pass.dtype, 1, 1, tensor_bytes / size_of(pass.dtype)}});
  const Tensors tensors{scratch, scratch + input, scratch + input + kernel};
  const Workspace workspace(scratch + tensor_bytes, workspace_bytes);

  const int64_t written = pass.writes == Writes::kInput ? input : tensor_bytes - input - kernel;
  const float finish =
      pass.wants_finish ? kFinishMicroseconds + written / kFinishBytesPerMicrosecond : 0;

  const Stopwatch stopwatch(context);
  auto measure = [&](const Plan& plan, int launches) {
    try {
      return (plan.finishes ? 0 : finish) + stopwatch.microseconds_each(launches, [&] {
        plan.launch(tensors, workspace, context);
      });
    } catch (const std::exception&) {
      return INFINITY;
    }
  };
  std::vector<float> times;
  for (const Plan& plan : plans) {
    measure(plan, 1);  // loads its kernels
    times.push_back(measure(plan, 1));
  }
  const float best = *std::min_element(times.begin(), times.end());
  std::vector<size_t> contenders;
  for (size_t i = 0; i < plans.size(); ++i) {
    if (times[i] < kContenderRatio * best) contenders.push_back(i);
  }
  if (contenders.size() < 2) return times;
  const int launches =
      int(std::clamp<float>(kMicrosecondsPerRound / best, 1, kMaxLaunchesPerRound));
  for (size_t i : contenders) times[i] = 0;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i : contenders) times[i] += measure(plans[i], launches) / kRounds;
  }
  return times;
}

}  // namespace jaxconv::conv
