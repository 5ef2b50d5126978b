// Where a gathering pass has too few tiles to fill the GPU, several blocks share each one's chunks.
//
// Each warp leaves its sums in the workspace and counts its arrival. The last to arrive adds up all
// parts, in their order, and goes on to the epilogue. So no block waits for another.
#pragma once

#include "conv/dense/wgmma/patch.cuh"
#include "conv/dense/wgmma/products.cuh"

namespace jaxconv::conv::wgmma {

// The sums are [patch's warp][part][vector][lane]. The counts of arrivals follow.
class Parts {
  static constexpr int kVectors = sizeof(Sums) / sizeof(float4), kWarps = kLayout.sharing_warps();

 public:
  __device__ __forceinline__ explicit Parts(const Launch& launch) {
    constexpr int64_t kStart = kLayout.packed_bytes();
    sums_ = reinterpret_cast<float4*>(static_cast<char*>(launch.workspace) + kStart);
  }

  // By the whole grid of an earlier kernel.
  __device__ __forceinline__ void clear_arrivals() const {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < kWarps; i += gridDim.x * blockDim.x)
      arrivals()[i] = 0;
  }

  // Returns whether `sums` has become the total. A block has one item.
  __device__ __forceinline__ bool add_up(Sums& sums) const {
    const int lane = threadIdx.x % kWarp;
    const int warp = blockIdx.x / kParts * (kBands * kWarpgroup / kWarp) + threadIdx.x / kWarp;
    auto of = [&](int part) { return sums_ + (warp * kParts + part) * kVectors * kWarp + lane; };
#pragma unroll
    for (int i = 0; i < kVectors; ++i) of(blockIdx.x % kParts)[i * kWarp] = sums[i];
    __threadfence(), __syncwarp();
    const int earlier = lane == 0 ? atomicAdd(arrivals() + warp, 1) : 0;
    if (__shfl_sync(cuda::kAllLanes, earlier, 0) < kParts - 1) return false;
    __threadfence();
    clear(sums);
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) add(sums[i], __ldcg(of(part) + i * kWarp));
    }
    return true;
  }

 private:
  __device__ __forceinline__ int* arrivals() const {
    return reinterpret_cast<int*>(sums_ + kWarps * kParts * kVectors * kWarp);
  }

  float4* sums_;
};

}  // namespace jaxconv::conv::wgmma
