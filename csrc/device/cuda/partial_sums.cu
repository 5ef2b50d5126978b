// A block owns a strip of one gradient instance's columns. Its threads take turns at the rows, and
// then add up their sums. The data is small and in L2, so latency bounds it: the more rows, the
// narrower the strips, until a thread has all its loads in flight at once.
#include "device/cuda/partial_sums.h"

#include <climits>

#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"
#include "device/divisor.h"

namespace jaxconv::cuda {
namespace {

constexpr int kThreads = 256, kLoads = 8;
constexpr int kLeastColumns = 8;  // a sector

struct Job {
  const float* data;
  Parameter gradient;
  int64_t rows;  // of an instance
  int column_bits, blocks;
  Divisor strips;
};

struct Jobs {
  Job job[kMaxPartialSums];
};

__global__ void __launch_bounds__(kThreads) sum_rows(const __grid_constant__ Jobs jobs) {
  int instance = blockIdx.x;
  const Job* job = jobs.job;
  for (; instance >= job->blocks; ++job) instance -= job->blocks;
  const int columns = 1 << job->column_bits, turns = kThreads >> job->column_bits;
  const int64_t width = job->gradient.size, rows = job->rows;
  const int64_t column =
      int64_t(job->strips.take(instance)) * columns + (threadIdx.x & (columns - 1));

  float sum = 0;
  const float* first = job->data + instance * rows * width + column;
#pragma unroll 1
  for (int64_t row = threadIdx.x >> job->column_bits; row < rows && column < width;) {
    float terms[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, row += turns) terms[i] = row < rows ? first[row * width] : 0;
#pragma unroll
    for (float term : terms) sum += term;
  }
  for (int distance = columns; distance < kWarp; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);

  __shared__ float sums[kThreads];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= columns || column >= width) return;
  const int step = max(columns, kWarp);
  for (int other = threadIdx.x + step; other < kThreads; other += step) sum += sums[other];
  store_element(job->gradient, instance * width + column, sum);
}

Job job_of(const PartialSums& sums) {
  Job job{sums.data, sums.gradient, sums.rows / sums.gradient.instances};
  auto suits = [&](int columns) {
    return columns <= kLeastColumns ||
           (columns <= kThreads && job.rows <= kThreads / columns * kLoads);
  };
  while (suits(2 << job.column_bits)) ++job.column_bits;
  const int64_t strips = ceil_div(sums.gradient.size, 1 << job.column_bits);
  require(strips * sums.gradient.instances <= INT_MAX, "a gradient of ",
          sums.gradient.instances * sums.gradient.size, " elements is too large");
  job.strips = int(strips), job.blocks = int(strips * sums.gradient.instances);
  return job;
}

}  // namespace

void finish_sums(const std::vector<PartialSums>& sums, const Context& context) {
  Jobs jobs{};
  Job* job = jobs.job;
  int64_t blocks = 0;
  for (const PartialSums& one : sums) {
    if (one.gradient) blocks += (*job++ = job_of(one)).blocks;
  }
  if (blocks) launch(sum_rows, {blocks, kThreads}, context, jobs);
}

}  // namespace jaxconv::cuda
