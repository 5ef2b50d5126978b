// Takes float32 chunks into the ring, as scaling.cuh describes.
#pragma once

#include "conv/dense/wgmma/ring.cuh"
#include "conv/dense/wgmma/scaling.cuh"
#include "conv/dense/wgmma/staging.cuh"

namespace jaxconv::conv::wgmma {

// What packing has found of the weights that a chunk meets.
class LossyWeights {
 public:
  // The exponent of the least scaled weight, if float16 does not hold that. Otherwise 0.
  __device__ __forceinline__ int bottom(const Launch& launch, const Chunk& chunk) {
    constexpr int kPerBand = kBand / kScaledRows;
    if (!kLayout.gathers()) return 0;
    if (chunk.band != band_) {
      cuda::wait_for_previous_kernel();
      const RowScales* scales =
          launch.scales + (band_ = chunk.band) * kPerBand + threadIdx.x % (kBands * kPerBand);
      slices_ = __reduce_or_sync(cuda::kAllLanes, __ldcg(&scales->lossy_slices));
      bottom_ = __reduce_min_sync(cuda::kAllLanes, __ldcg(&scales->bottom));
    }
    return slices_ >> chunk.slice % 32 & 1 ? bottom_ : 0;
  }

 private:
  int band_ = -1, bottom_ = 0;
  uint32_t slices_ = 0;
};

// It tries the powers of two that served the chunk before, and measures a chunk only if they fail.
class Converter {
  static constexpr bool kHasTarget = Chunk::kTargets > 0;  // If not, the weights come scaled.

 public:
  // The first guess comes from a few rows.
  __device__ __forceinline__ Converter(const Launch& launch, const Chunk& first)
      : launch_(launch), staging_(launch) {
    const Piece source = staging_.sample(first, Box<true>::kSteps / 2);
    const Piece target = staging_.sample(first, lesser(Chunk::kSourceSteps, Chunk::kSteps - 1));
    Extremes found[2];
    found[0].add(source), found[1].add(target);
    is_trusted_ = adapt_to(found, 0);
  }

  __device__ __forceinline__ void stage(const Chunk& chunk, const Chunk& next, Ring& ring) {
    if (chunk.starts_sums) summed_ = {};
    // The compiler may round a prologue otherwise where it measures, so it does that only once.
    bool has_measured = false;
#pragma unroll 1
    for (int round = 0; round < kRounds;) {
      if (!has_started_) staging_.start(chunk);
      ring.await_room();
      if (is_trusted_) {
        if ((is_trusted_ = has_started_ = stage_scaled(chunk, next, ring.data())))
          return ring.publish({exponent(), kScaled});
        continue;
      }
      Extremes found[2];
      staging_.convert<false>(chunk, chunk, ring.data(),
                              [&](const Piece& piece, int, bool is_target) {
                                is_target ? found[1].add(piece) : found[0].add(piece);
                                return unscaled(piece, round, is_target);
                              });
      has_started_ = round + 1 < kRounds;
      if (has_measured || !(is_trusted_ = adapt_to(found, weights_.bottom(launch_, chunk))))
        ring.publish({0, round++});
      has_measured = true;
    }
  }

 private:
  __device__ __forceinline__ int exponent() const { return exponents_[0] + exponents_[1]; }

  __device__ __forceinline__ bool stage_scaled(const Chunk& chunk, const Chunk& next, char* slot) {
    constexpr Range kHalf{kHalfTop, kHalfBottom};
    Halver source(exponents_[0]), target(exponents_[1]);
    staging_.convert<!kHasPrologue>(chunk, next, slot,
                                    [&](const Piece& piece, int, bool is_target) {
                                      return is_target ? target(piece) : source(piece);
                                    });
    const bool is_lossless =
        barrier_.all(source.was_lossless() && (!kHasTarget || target.was_lossless()));
    if (!is_lossless || weights_.bottom(launch_, chunk)) return false;
    summed_ = summed_ | kHalf.times(kHalf).scaled(-exponent());
    return true;
  }

  // Returns whether it has found powers for which `stage_scaled` will succeed.
  __device__ __forceinline__ bool adapt_to(const Extremes (&found)[2], int lossy_bottom) {
    constexpr int kUsualTop = kHalfSafeTop - 1;  // which leaves the next chunks room to grow
    // Between these, a float32 sum of 2^31 products neither overflows nor loses its least one.
    constexpr int kMostProduct = 95, kLeastProduct = -125;
    Range ranges[2] = {{}, {kHalfSafeTop, min(lossy_bottom, kHalfBottom)}};
    bool fits = !lossy_bottom;
#pragma unroll
    for (int i = 0; i < 1 + kHasTarget; ++i) {
      const Range range = ranges[i] = of_all(found[i], i);
      if (range.is_empty()) continue;
      exponents_[i] =
          range.exponent_for(kUsualTop + (range.top - range.bottom > kUsualTop - kHalfBottom));
      fits &= range.scaled(exponents_[i]).fits_half() && range.bottom >= -kMostExponent;
    }
    barrier_.sync();
    summed_ = summed_ | ranges[0].times(ranges[1]);
    const Range products = summed_.scaled(exponent());
    return fits && products.top <= kMostProduct && products.bottom >= kLeastProduct;
  }

  // Reductions end in uniform registers, and so does all that follows from them.
  __device__ __forceinline__ Range of_all(Extremes own, int tensor) const {
    constexpr int kWarps = kWarpgroup / kWarp;
    auto of_warp = [](Extremes e) -> Extremes {
      return {__reduce_max_sync(cuda::kAllLanes, e.most),
              __reduce_min_sync(cuda::kAllLanes, e.least)};
    };
    uint32_t (&all)[kWarps][2] = control().extremes[tensor];
    uint32_t *mine = all[threadIdx.x / kWarp % kWarps], *other = all[threadIdx.x % kWarps];
    own = of_warp(own);
    if (threadIdx.x % kWarp == 0) mine[0] = own.most, mine[1] = own.least;
    barrier_.sync();
    return of_warp({other[0], other[1]}).range();
  }

  const cuda::NamedBarrier barrier_{1, kWarpgroup};
  const Launch& launch_;
  Staging staging_;
  LossyWeights weights_;
  int exponents_[2] = {};  // of the source and the target
  bool is_trusted_, has_started_ = false;
  Range summed_;  // of the products that the consumers' sums hold
};

}  // namespace jaxconv::conv::wgmma
