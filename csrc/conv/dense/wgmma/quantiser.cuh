// Takes chunks into the ring as FP8. A box may hold several samples, so each row has its factor.
#pragma once

#include "conv/dense/wgmma/fp8.cuh"
#include "conv/dense/wgmma/staging.cuh"

namespace jaxconv::conv::wgmma {

class Quantiser {
 public:
  __device__ __forceinline__ Quantiser(const Launch& launch, const Chunk& first)
      : launch_(launch), staging_(launch) {
    staging_.start(first);
    cuda::wait_for_previous_kernel();
  }

  __device__ __forceinline__ void stage(const Chunk& chunk, const Chunk& next, Ring& ring) {
    // A thread looks up the factors of the rows whose pixels it has worked out.
    constexpr int kOwn = ceil_div(Chunk::kSteps, kRowThreads);
    float factors[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      factors[i] = power_of_two(exponent_at<true>(launch_, chunk.row(i * kRowThreads).pixel));
    ring.await_room();
    staging_.convert<false>(chunk, next, ring.data(), [&](const Piece& piece, int step, bool) {
      float factor = factors[0];
#pragma unroll
      for (int i = 1; i < kOwn; ++i) factor = step >= i * kRowThreads ? factors[i] : factor;
      return to_fp8(piece, __shfl_sync(cuda::kAllLanes, factor, step % kRowThreads, kRowThreads));
    });
    ring.publish({0, kScaled});
  }

 private:
  const Launch& launch_;
  Staging staging_;
};

}  // namespace jaxconv::conv::wgmma
