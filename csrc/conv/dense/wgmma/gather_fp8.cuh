// The gathering kernels, and the one that FP8 adds: it finds each sample's largest magnitude.
//
// A block reads a stretch of one sample, and DRAM bounds it. It runs beside the kernel that packs
// the weights, which clears the magnitudes.
#include "conv/dense/wgmma/gather.cuh"

namespace jaxconv::conv::wgmma {

extern "C" __global__ void __launch_bounds__(kMeasureThreads)
    jaxconv_wgmma_measure(const __grid_constant__ Launch launch) {
  constexpr int64_t kVectors = kLayout.sample_vectors();
  constexpr int kWarps = kMeasureThreads / kWarp;
  constexpr unsigned kPixelVectors = kPixelChannels / kVectorChannels;
  cuda::let_next_kernel_start();
  unsigned sample = blockIdx.x;
  const int64_t first =
      int64_t(take(sample, kLayout.sample_blocks())) * kMeasureThreads * kMeasuredVectors +
      threadIdx.x;
  cuda::Packed<T, kVectorChannels> vectors[kMeasuredVectors];
#pragma unroll
  for (int i = 0; i < kMeasuredVectors; ++i) {
    uint64_t index = sample * kVectors + lesser(first + i * kMeasureThreads, kVectors - 1);
    bool is_head = false;
    if constexpr (kJoinHead)
      index = index_in_part<uint64_t>(index, kJoinHead / kVectorChannels,
                                      kJoinPeriod / kVectorChannels, is_head);
    reinterpret_cast<uint4&>(vectors[i]) =
        __ldg(static_cast<const uint4*>(is_head ? launch.head : launch.source) + index);
  }
  float own = 0;
  CompiledPrologue<T, kNeighbours, kVectorChannels> prologue(launch.neighbours.prologue);
#pragma unroll
  for (int i = 0; i < kMeasuredVectors; ++i) {
    auto values = cuda::unpack(vectors[i]);
    if constexpr (kHasPrologue) {
      const int64_t index = lesser(first + i * kMeasureThreads, kVectors - 1);
      if (i == 0 || kMeasureThreads % kPixelVectors ||
          kVectors % (kMeasureThreads * kMeasuredVectors))
        prologue.template load<kVectorChannels>(sample, kPixelChannels, [&](int) {
          return int(index % kPixelVectors) * kVectorChannels;
        });
      values = cuda::unpack(cuda::pack<T>(prologue(values)));
    }
    own = largest_finite(own, values);
  }

  uint32_t* of_warps = reinterpret_cast<uint32_t*>(cuda::dynamic_shared_memory());
  uint32_t largest = __reduce_max_sync(cuda::kAllLanes, __float_as_uint(own));
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = largest;
  __syncthreads();
  largest = __reduce_max_sync(cuda::kAllLanes, of_warps[threadIdx.x % kWarps]);
  cuda::wait_for_previous_kernel();
  if (threadIdx.x == 0) atomicMax(largest_of_samples(launch) + sample, largest);
}

}  // namespace jaxconv::conv::wgmma
