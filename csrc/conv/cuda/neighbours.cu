// The plain kernels of reference/neighbours.h, and the last step of any kernel's moments or sums.
#include "conv/cuda/neighbours.h"

#include "conv/reference/neighbours.h"
#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"
#include "device/cuda/partial_sums.h"

namespace jaxconv::conv {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads) plain_neighbours(const __grid_constant__ Apart apart) {
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (thread < apart.threads()) apart.run<T>(thread);
}

}  // namespace

void finish_neighbours(const Neighbours& n, void* partial, int64_t rows, const Context& context) {
  if (n.moments) cuda::finish_moments(partial, rows, n.moments, context);
  if (n.sums) cuda::finish_sums({{static_cast<float*>(partial), rows, n.sums}}, context);
}

void run_apart_on_cuda(const Apart& apart, const Context& context) {
  cuda::with_dtype(apart.dtype, [&](auto tag) {
    cuda::launch(plain_neighbours<typename decltype(tag)::Type>,
                 {ceil_div(apart.threads(), kThreads), kThreads}, context, apart);
  });
  if (apart.partial) finish_neighbours(apart.neighbours, apart.partial, apart.parts(), context);
}

}  // namespace jaxconv::conv
