#include "device/cpu/parallel.h"

#include <atomic>
#include <memory>
#include <thread>

#include "device/arithmetic.h"

namespace jaxconv::cpu {
namespace {

// Threads claim runs of tasks, several runs each, which keeps neighbours in one cache.
constexpr int kRunsPerThread = 8;

struct Queue {
  const std::function<void(int64_t)>* task;
  int64_t count, run;
  std::atomic<int64_t> next{0}, done{0};

  void drain() {
    for (int64_t first; (first = next.fetch_add(run)) < count;) {
      const int64_t end = lesser(first + run, count);
      for (int64_t i = first; i < end; ++i) (*task)(i);
      done += end - first;
    }
  }
};

}  // namespace

// The caller may itself be one of the pool's threads, so it waits only for tasks that are running.
// A helper that starts late finds the queue empty, and touches nothing else.
void parallel_for(const Context& context, int64_t count, const std::function<void(int64_t)>& task) {
  if (context.threads == 1 || count == 1) {
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  const auto queue = std::make_shared<Queue>();
  queue->task = &task;
  queue->count = count;
  queue->run = greater(count / (context.threads * kRunsPerThread), 1);
  for (int helper = 1; helper < lesser(context.threads, count); ++helper) {
    context.schedule([queue] { queue->drain(); });
  }
  queue->drain();
  while (queue->done < count) std::this_thread::yield();
}

}  // namespace jaxconv::cpu
