// The reference norm on the CPU, which lets implementation="native" take an expression.
#include "device/cpu/parallel.h"
#include "device/cpu/scalars.h"
#include "norm/engine.h"
#include "norm/reference/group.h"
#include "runtime/memory.h"

namespace jaxconv::norm {
namespace {

struct OneLane {
  static constexpr int kCount = 1;

  static int index() { return 0; }
  static double sum(double value) { return value; }
  static float load(const void* array, DType dtype, int64_t index) {
    return cpu::load_channel({const_cast<void*>(array), dtype, 1}, 0, index, 0);
  }
  static void store(void* array, DType dtype, int64_t index, float value) {
    cpu::store_element({array, dtype}, index, value);
  }
};

CallPlan plan(const Problem& p) {
  return {{"reference"},
          "an expression or a prologue is fast only where it is compiled, by NVRTC",
          {0, ceil_div(ReferenceRuns(p).workspace_bytes, p.batch)}};
}

void run(const Problem& p, Workspace workspace, const Context& context) {
  const ReferenceRuns runs(p);
  const WorkspaceOrLoan room(workspace, runs.workspace_bytes, context);
  float* unused = static_cast<float*>(room.workspace.data());
  GradientSums sums{};
  for (int i = 0; i < kGradients; ++i) {
    if (p.gradient(i)) sums.rows[i] = std::exchange(unused, unused + runs.count * p.channels);
  }
  cpu::parallel_for(context, runs.count * p.groups,
                    [&](int64_t worker) { ReferenceWorker<OneLane>(p, sums, runs, worker).run(); });
  for (int i = 0; i < kGradients; ++i) {
    if (const Parameter& gradient = p.gradient(i))
      cpu::add_partial_sums(sums.rows[i], runs.count / gradient.instances, DType::kFloat32,
                            gradient, context);
  }
}

}  // namespace

const Engine kCpuReferenceEngine{plan, run};

}  // namespace jaxconv::norm
