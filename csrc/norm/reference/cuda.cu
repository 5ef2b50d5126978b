// The reference norm on the GPU, which runs exported programs where there is no NVRTC. A block is
// one warp, and one worker. Nothing is reused.
#include "norm/reference/cuda.h"

#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"
#include "norm/cuda/gradients.h"
#include "norm/reference/group.h"
#include "runtime/memory.h"

namespace jaxconv::norm {
namespace {

struct WarpLanes {
  static constexpr int kCount = cuda::kWarp;

  static __device__ int index() { return threadIdx.x; }
  static __device__ double sum(double value) {
    for (int distance = kCount / 2; distance > 0; distance /= 2)
      value += __shfl_xor_sync(cuda::kAllLanes, value, distance);
    return value;
  }
  static __device__ __noinline__ float load(const void* array, DType dtype, int64_t index) {
    const Parameter whole{const_cast<void*>(array), dtype, 1};
    return cuda::PendingElement::of(whole, 0, index).value(whole, 0);
  }
  static __device__ __noinline__ void store(void* array, DType dtype, int64_t index, float value) {
    cuda::store_element({array, dtype}, index, value);
  }
};

struct Launch {
  Problem problem;
  GradientSums sums;
  ReferenceRuns runs;
};

__global__ void reference_norm(const __grid_constant__ Launch l) {
  ReferenceWorker<WarpLanes>(l.problem, l.sums, l.runs, blockIdx.x).run();
}

}  // namespace

int64_t reference_workspace_bytes(const Problem& p) { return ReferenceRuns(p).workspace_bytes; }

void run_reference_on_cuda(const Problem& p, Workspace workspace, const Context& context) {
  const ReferenceRuns runs(p);
  const WorkspaceOrLoan room(workspace, runs.workspace_bytes, context);
  summing(p, room.workspace.data(), runs.count, context, [&](const GradientSums& sums) {
    cuda::launch(reference_norm, {runs.count * p.groups, cuda::kWarp}, context,
                 Launch{p, sums, runs});
  });
}

}  // namespace jaxconv::norm
