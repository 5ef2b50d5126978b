#include "conv/backend.h"

#include <cstring>

#include "conv/cpu/epilogue.h"
#include "device/cpu/parallel.h"

namespace jaxconv::conv {
namespace {

constexpr int64_t kRowsPerTask = 256;

int64_t tasks_per_sample(const Problem& p) { return ceil_div(p.y_positions(), kRowsPerTask); }

int64_t sum_bytes(const Problem& p) {
  return p.dbias ? p.y_channels() * size_of(accumulator_of(p.dtype)) : 0;
}

// `sums` has a row for each task.
void for_rows(const Problem& p, void* z, char* sums, const Context& context) {
  const int64_t tasks = tasks_per_sample(p), positions = p.y_positions();
  cpu::with_best_isa([&](auto isa) {
    cpu::parallel_for(context, p.batch * tasks, [&](int64_t task) {
      const int64_t sample = task / tasks * positions, first = task % tasks * kRowsPerTask;
      void* own = p.dbias ? std::memset(sums + task * sum_bytes(p), 0, sum_bytes(p)) : nullptr;
      run_epilogue<decltype(isa)::value>(
          p, {sample + first, sample + lesser(first + kRowsPerTask, positions), z, own});
    });
  });
}

void finish_forward(const Problem& p, void* z, const Context& context) {
  p.epilogue.program.size ? interpret_epilogue(p, z, context) : for_rows(p, z, nullptr, context);
}

void start_backward(const Problem& p, void* dz, Workspace workspace, const Context& context) {
  if (p.epilogue.program.size) return interpret_epilogue(p, dz, context);
  char* sums = workspace.take(p.batch * tasks_per_sample(p) * sum_bytes(p));
  for_rows(p, dz, sums, context);
  if (p.dbias)
    cpu::add_partial_sums(sums, p.dbias.samples_per_instance * tasks_per_sample(p),
                          accumulator_of(p.dtype), p.dbias, context);
}

}  // namespace

extern const Engine kCpuDepthwiseEngine, kCpuPlanarEngine, kCpuReferenceEngine;

const Backend kCpuBackend{
    {&kCpuDepthwiseEngine, &kCpuPlanarEngine},
    &kCpuReferenceEngine,
    [] { return 0; },
    [] { return std::string("cpu"); },
    finish_forward,
    start_backward,
    [](const Problem& p) { return WorkspaceSize{0, tasks_per_sample(p) * sum_bytes(p)}; },
    run_apart_on_cpu};

}  // namespace jaxconv::conv
