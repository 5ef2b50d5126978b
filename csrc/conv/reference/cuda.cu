// The reference convolution on the GPU, for the rare pass that has no other plan. A thread owns one
// element of an output or input, and a warp one element of a kernel. Nothing is reused.
#include <climits>

#include "conv/reference/element.h"
#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"

namespace jaxconv::conv {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    reference_pass(const __grid_constant__ Reference<T> reference) {
  const int parts = reference.writes_kernel() ? cuda::kWarp : 1, part = threadIdx.x % parts;
  const int64_t element = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / parts;
  if (element >= reference.elements()) return;
  double sum = reference.sum(element, part, parts);
  for (int distance = parts / 2; distance > 0; distance /= 2) {
    sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
  }
  if (part == 0) reference.store(element, sum);
}

std::vector<Plan> plans(const Pass& pass, int64_t, int) {
  auto launch = [pass](const Tensors& tensors, Workspace, const Context& context) {
    cuda::with_dtype(pass.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      const Reference<T> reference(pass, tensors);
      const int64_t threads = reference.elements() * (reference.writes_kernel() ? cuda::kWarp : 1);
      cuda::launch(reference_pass<T>, {ceil_div(threads, kThreads), kThreads}, context, reference);
    });
  };
  return {{"reference", launch}};
}

std::string refusal(const Pass& pass) {
  if (pass.dtype == DType::kFloat64) return "does not take float64";
  const Geometry& g = pass.geometry;
  const int64_t largest = pass.batch * greater(g.input_size(), g.output_size());
  return largest > INT_MAX ? concat("a tensor of ", largest, " elements is too large") : "";
}

}  // namespace

extern const Engine kCudaReferenceEngine{.name = "reference",
                                         .refusal = refusal,
                                         .plans = plans,
                                         .channels = Channels::kEither,
                                         .takes_padding_modes = true,
                                         .takes_any_source = true,
                                         .takes_wide_kernel = true};

}  // namespace jaxconv::conv
