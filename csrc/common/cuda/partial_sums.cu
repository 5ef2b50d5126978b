// A block owns 32 columns of one gradient instance. Its warps take turns at the rows, and the
// first warp adds up their sums. The data is small and in L2, so latency bounds it.
#include "common/cuda/partial_sums.h"

#include "common/cuda/device.h"
#include "common/cuda/numeric.cuh"

namespace jaxconv::cuda {
namespace {

constexpr int kMaxWarps = 32;
constexpr int kRowsPerWarp = 4;  // enough loads in flight to be worth a warp

struct Arguments {
  PartialSums sums[kMaxPartialSums];
  int64_t blocks[kMaxPartialSums];
};

__global__ void __launch_bounds__(kMaxWarps* kWarp) sum_rows(const __grid_constant__ Arguments a) {
  int64_t block = blockIdx.x;
  int which = 0;
  for (; block >= a.blocks[which]; ++which) block -= a.blocks[which];
  const PartialSums& sums = a.sums[which];

  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int64_t width = sums.gradient.size, strips = ceil_div(width, kWarp);
  const int64_t instance = block / strips, column = block % strips * kWarp + lane;
  const int64_t rows = sums.rows / sums.gradient.instances;

  float sum = 0;
  if (column < width) {
    const float* first = sums.data + instance * rows * width + column;
#pragma unroll 4
    for (int64_t row = warp; row < rows; row += warps) sum += first[row * width];
  }
  float* warp_sums = reinterpret_cast<float*>(dynamic_shared_memory());
  warp_sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp != 0 || column >= width) return;
  for (int other = 1; other < warps; ++other) sum += warp_sums[other * kWarp + lane];
  store_element(sums.gradient, instance * width + column, sum);
}

}  // namespace

void finish_sums(std::initializer_list<PartialSums> sums, const Context& context) {
  Arguments arguments{};
  int count = 0;
  int64_t blocks = 0, rows = 0;
  for (const PartialSums& one : sums) {
    if (!one.gradient) continue;
    arguments.sums[count] = one;
    arguments.blocks[count] = one.gradient.instances * ceil_div(one.gradient.size, kWarp);
    blocks += arguments.blocks[count++];
    rows = greater(rows, one.rows / one.gradient.instances);
  }
  if (count == 0) return;
  const int threads = int(lesser(ceil_div(rows, kRowsPerWarp), kMaxWarps)) * kWarp;
  launch(sum_rows, {blocks, threads, threads * int(sizeof(float))}, context, arguments);
}

}  // namespace jaxconv::cuda
