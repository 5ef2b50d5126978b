// The direct convolution on the GPU, for the rare pass that has no other plan. A thread owns one
// element of an output or input, and a warp one element of a kernel. Nothing is reused.
#include <climits>

#include "common/cuda/device.h"
#include "common/cuda/numeric.cuh"
#include "conv/direct/element.h"

namespace jaxconv::conv {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) direct_pass(const __grid_constant__ Direct<T> direct) {
  const int parts = direct.writes_kernel() ? cuda::kWarp : 1, part = threadIdx.x % parts;
  const int64_t element = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / parts;
  if (element >= direct.elements()) return;
  double sum = direct.sum(element, part, parts);
  for (int distance = parts / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
  }
  if (part == 0) direct.store(element, sum);
}

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    cuda::with_dtype(pass.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      const Direct<T> direct(pass, tensors);
      const int64_t threads = direct.elements() * (direct.writes_kernel() ? cuda::kWarp : 1);
      cuda::launch(direct_pass<T>, {ceil_div(threads, kThreads), kThreads}, context, direct);
    });
  };
  return {{"direct", launch}};
}

std::string refusal(const Pass& pass) {
  if (pass.dtype == DType::kFloat64) return "does not take float64";
  const Geometry& g = pass.geometry;
  const int64_t largest = pass.batch * greater(g.input_size(), g.output_size());
  return largest > INT_MAX ? concat("a tensor of ", largest, " elements is too large") : "";
}

}  // namespace

extern const Engine kCudaDirectEngine{"direct", refusal,
                                      [](const Pass&) { return WorkspaceSize{}; }, plans};

}  // namespace jaxconv::conv
