// A block owns a strip of one gradient instance's columns. Its threads take turns at the rows, and
// then add up their sums. The data is small and in L2, so latency bounds it: the more rows, the
// narrower the strips, until a thread has all its loads in flight at once.
#include "device/cuda/partial_sums.h"

#include <climits>

#include "device/cuda/device.h"
#include "device/cuda/numeric.cuh"
#include "device/divisor.h"
#include "device/moments.h"

namespace jaxconv::cuda {
namespace {

constexpr int kThreads = 256, kLoads = 8, kSectorBytes = 32;

struct Job {
  const void* data;
  Parameter result;
  int64_t rows, width;  // of an instance
  int column_bits, blocks;
  Divisor strips;
};

struct Jobs {
  Job job[kMaxPartialSums];
};

// A thread's column of an instance.
template <class Term>
struct Column {
  const Job& job;
  int64_t index, at;  // in the instance, and in all
  const Term* first;

  __device__ Column(const Job& job, int block) : job(job) {
    const int columns = 1 << job.column_bits;
    index = int64_t(job.strips.take(block)) * columns + (threadIdx.x & (columns - 1));
    at = block * job.width + index;
    first = static_cast<const Term*>(job.data) + block * job.rows * job.width +
            lesser(index, job.width - 1);
  }

  __device__ bool has_total() const {
    return threadIdx.x < 1 << job.column_bits && index < job.width;
  }

  // Of `widened(term)`. A Term of zeros must add nothing.
  template <class Widen>
  __device__ auto total(Widen&& widened) const {
    using Sum = decltype(widened(*first));
    const int columns = 1 << job.column_bits, turns = kThreads >> job.column_bits;
    Sum sum{};
#pragma unroll 1
    for (int64_t row = threadIdx.x >> job.column_bits; row < job.rows;) {
      Term terms[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i, row += turns)
        terms[i] = row < job.rows ? first[row * job.width] : Term{};
#pragma unroll
      for (const Term& term : terms) sum += widened(term);
    }
    for (int distance = columns; distance < kWarp; distance *= 2) {
      sum += of_other_lane(sum, distance);
    }
    Sum* const sums = reinterpret_cast<Sum*>(dynamic_shared_memory());
    sums[threadIdx.x] = sum;
    __syncthreads();
    const int step = max(columns, kWarp);
    for (int other = threadIdx.x + step; has_total() && other < kThreads; other += step)
      sum += sums[other];
    return sum;
  }
};

__global__ void __launch_bounds__(kThreads) sum_rows(const __grid_constant__ Jobs jobs) {
  int block = blockIdx.x;
  const Job* job = jobs.job;
  for (; block >= job->blocks; ++job) block -= job->blocks;
  const Column<float> column(*job, block);
  const float sum = column.total([](float term) { return term; });
  if (column.has_total()) store_element(job->result, column.at, sum);
}

__global__ void __launch_bounds__(kThreads) combine_moments(const __grid_constant__ Job job) {
  const Column<PartialMoments> column(job, blockIdx.x);
  const float origin = column.first->centre;
  const MomentSums sums =
      column.total([&](PartialMoments part) { return MomentSums::of(part, origin); });
  if (column.has_total()) sums.store(origin, static_cast<float*>(job.result.data) + 3 * column.at);
}

Job job_of(const void* data, int64_t rows, const Parameter& result, int64_t width, int term_bytes) {
  Job job{data, result, rows / result.instances, width};
  auto suits = [&](int columns) {
    return columns * term_bytes <= kSectorBytes ||
           (columns <= kThreads && job.rows <= kThreads / columns * kLoads);
  };
  while (suits(2 << job.column_bits)) ++job.column_bits;
  const int64_t strips = ceil_div(width, 1 << job.column_bits);
  require(strips * result.instances <= INT_MAX, "a gradient of ", result.instances * width,
          " elements is too large");
  job.strips = int(strips), job.blocks = int(strips * result.instances);
  return job;
}

}  // namespace

void finish_moments(const void* data, int64_t rows, const Parameter& moments,
                    const Context& context) {
  const Job job = job_of(data, rows, moments, moments.size / 3, sizeof(PartialMoments));
  launch(combine_moments, {job.blocks, kThreads, kThreads * sizeof(MomentSums)}, context, job);
}

void finish_sums(const std::vector<PartialSums>& sums, const Context& context) {
  Jobs jobs{};
  Job* job = jobs.job;
  int64_t blocks = 0;
  for (const PartialSums& one : sums) {
    if (one.gradient)
      blocks +=
          (*job++ = job_of(one.data, one.rows, one.gradient, one.gradient.size, sizeof(float)))
              .blocks;
  }
  if (blocks) launch(sum_rows, {blocks, kThreads, kThreads * sizeof(float)}, context, jobs);
}

}  // namespace jaxconv::cuda
