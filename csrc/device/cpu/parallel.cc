#include "device/cpu/parallel.h"

#include <atomic>
#include <memory>
#include <thread>

#include "device/arithmetic.h"

#include "device/cpu/scalars.h"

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

namespace {

constexpr int64_t kColumnsPerTask = 1024;

template <class Real>
void add(const Real* sums, int64_t rows, const Parameter& gradient, const Context& context) {
  const int64_t width = gradient.size, strips = ceil_div(width, kColumnsPerTask);
  parallel_for(context, gradient.instances * strips, [&](int64_t task) {
    const int64_t instance = task / strips, first = task % strips * kColumnsPerTask;
    const int64_t columns = lesser(kColumnsPerTask, width - first);
    double totals[kColumnsPerTask] = {};
    for (int64_t row = instance * rows; row < (instance + 1) * rows; ++row) {
      for (int64_t i = 0; i < columns; ++i) totals[i] += sums[row * width + first + i];
    }
    for (int64_t i = 0; i < columns; ++i)
      store_element(gradient, instance * width + first + i, totals[i]);
  });
}

}  // namespace

void add_partial_sums(const void* sums, int64_t rows, DType dtype, const Parameter& gradient,
                      const Context& context) {
  if (dtype == DType::kFloat64)
    return add(static_cast<const double*>(sums), rows, gradient, context);
  add(static_cast<const float*>(sums), rows, gradient, context);
}

}  // namespace jaxconv::cpu
