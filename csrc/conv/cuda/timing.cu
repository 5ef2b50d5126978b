// Times plans on scratch buffers.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <memory>

#include "conv/costs.h"
#include "conv/cuda/backend.h"
#include "device/cuda/device.h"

namespace jaxconv::conv {
namespace {

// Plans this close to the fastest are timed again, in turns, so that clock drift favours none. Each
// keeps its least time, since another process may hold the GPU for a millisecond.
constexpr float kContenderRatio = 1.25f;
// An engine's plans come the most promising first, so after one this far behind, the rest are not
// tried. cuDNN's last resorts take up to a quarter of a second each.
constexpr float kHopelessRatio = 50;
// A first launch that keeps the GPU busy for this long is time enough for a hopeless plan.
constexpr float kLongMicroseconds = 10000;
constexpr int kRounds = 3;
constexpr float kMicrosecondsPerRound = 600;
constexpr int kMaxLaunchesPerRound = 8;
// The host needs about this long to issue a launch.
constexpr int kNanosecondsPerLaunch = 30000;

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
  const Scratch scratch(pass, workspace_bytes, context);
  if (!scratch) return {};
  const float finish = float(cost_of_epilogue(pass));

  const Stopwatch stopwatch(context);
  std::chrono::duration<float, std::micro> issuing{};  // the host's time for the latest launch
  auto measure = [&](const Plan& plan, int launches) {
    try {
      return (plan.absorbs ? 0 : finish) + stopwatch.microseconds_each(launches, [&] {
        const auto start = std::chrono::steady_clock::now();
        plan.run(scratch.tensors, scratch.workspace, context);
        issuing = std::chrono::steady_clock::now() - start;
      });
    } catch (const std::exception&) {
      return INFINITY;
    }
  };
  std::vector<float> times;
  std::map<std::pair<std::string, bool>, float> latest;  // by engine, and whether they absorb
  float best = INFINITY;
  for (const Plan& plan : plans) {
    float& previous = latest[{plan.name.substr(0, plan.name.find(' ')), plan.absorbs}];
    if (previous > kHopelessRatio * best) {
      times.push_back(previous);
      continue;
    }
    // The first launch also waits for the host to load its kernels, so it only gives a lower bound.
    float time = measure(plan, 1);
    time -= issuing.count();
    if (time <= std::max(kHopelessRatio * best, kLongMicroseconds)) time = measure(plan, 1);
    if (time <= kLongMicroseconds) time = std::min(time, measure(plan, 1));
    times.push_back(time);
    best = std::min(best, time);
    if (std::isfinite(time)) previous = time;
  }
  std::vector<size_t> contenders;
  for (size_t i = 0; i < plans.size(); ++i) {
    if (times[i] < kContenderRatio * best) contenders.push_back(i);
  }
  if (contenders.size() < 2) return times;
  const int launches =
      int(std::clamp<float>(kMicrosecondsPerRound / best, 1, kMaxLaunchesPerRound));
  for (size_t i : contenders) times[i] = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i : contenders) times[i] = std::min(times[i], measure(plans[i], launches));
  }
  return times;
}

}  // namespace jaxconv::conv
