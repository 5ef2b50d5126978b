// Takes float32 chunks into the ring, as scaling.cuh describes.
//
// They first land in a staging area, from which each thread reads back what it has copied. Loads to
// registers could not run far enough ahead: ptxas moves them down to their uses.
#pragma once

#include "conv/dense/wgmma/boxes.cuh"
#include "conv/dense/wgmma/ring.cuh"
#include "conv/dense/wgmma/scaling.cuh"

namespace jaxconv::conv::wgmma {

// Copies run some batches of steps ahead, from one chunk into the next.
class Staging {
  static constexpr int kSteps = Chunk::kSteps, kBatches = ceil_div(kSteps, kStagedSteps);
  static constexpr int kStart = kLayout.staging_start();
  static constexpr int kAhead = lesser(kBatches, kLayout.staged_batches);

 public:
  // Drops what is on its way.
  __device__ __forceinline__ void start(const Chunk& chunk) {
    cuda::wait_for_copies<0>();
#pragma unroll
    for (int batch = 0; batch < kAhead; ++batch) fetch(chunk, batch);
  }

  // Writes `convert(piece, is_target)` for a chunk that has been started, and starts `following`.
  // Unless it is unrolled, that must be the same chunk.
  template <bool kIsUnrolled, class Convert>
  __device__ __forceinline__ void convert(const Chunk& chunk, const Chunk& following, char* slot,
                                          Convert&& convert) {
#pragma unroll(kIsUnrolled ? kBatches : 1)
    for (int batch = 0; batch < kBatches; ++batch) {
      const int first = batch * kStagedSteps, ahead = batch + kAhead;
      Piece pieces[kStagedSteps];
      cuda::wait_for_copies<kAhead - 1>();
#pragma unroll
      for (int i = 0; i < kStagedSteps; ++i) {
        if (first + i < kSteps) pieces[i] = joined(*half(i, 0), *half(i, 1));
      }
      fetch(kIsUnrolled && ahead >= kBatches ? following : chunk,
            ahead < kBatches ? ahead : ahead - kBatches);
#pragma unroll
      for (int i = 0; i < kStagedSteps; ++i) {
        if (first + i < kSteps)
          *Chunk::in_slot(slot, first + i) = convert(pieces[i], first + i >= Chunk::kSourceSteps);
      }
    }
  }

  // Straight from global memory.
  static __device__ __forceinline__ Piece sample(const Row& row) {
    float4 halves[2];
    for_halves(row, [&](int i, const char* from, bool exists) {
      halves[i] = cuda::load_or_zero<float4>(from, exists);
    });
    return joined(halves[0], halves[1]);
  }

 private:
  static __device__ __forceinline__ Piece joined(float4 a, float4 b) {
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  template <class Body>
  static __device__ __forceinline__ void for_halves(const Row& row, Body&& body) {
    const int channel = own_piece() * 4, middle = row.width / 2;
    bool is_inside;
    const char* from = row.address(channel, is_inside);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      body(i, from + i * middle * sizeof(float),
           is_inside && channel < lesser(middle, row.channels - i * middle));
  }

  __device__ __forceinline__ float4* half(int step, int index) const {
    float4* own = reinterpret_cast<float4*>(cuda::dynamic_shared_memory() + kStart + offset_) +
                  threadIdx.x % kWarpgroup;
    return own + (2 * step + index) * kWarpgroup;
  }

  // In place of the oldest batch.
  __device__ __forceinline__ void fetch(const Chunk& chunk, int batch) {
#pragma unroll
    for (int i = 0; i < kStagedSteps; ++i) {
      if (batch * kStagedSteps + i >= kSteps) break;
      for_halves(chunk.row(batch * kStagedSteps + i),
                 [&](int index, const char* from, bool exists) {
                   cuda::copy_async_or_clear<16, true>(half(i, index), from, exists);
                 });
    }
    cuda::commit_copies();
    offset_ = offset_ == (kAhead - 1) * kStagedBytes ? 0 : offset_ + kStagedBytes;
  }

  int offset_ = 0;  // of the oldest batch
};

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
  __device__ __forceinline__ Converter(const Launch& launch, const Chunk& first) : launch_(launch) {
    const Piece source = Staging::sample(first.row(Box<true>::kSteps / 2));
    const Piece target = Staging::sample(first.row(lesser(Chunk::kSourceSteps, Chunk::kSteps - 1)));
    Extremes found[2];
    found[0].add(source), found[1].add(target);
    is_trusted_ = adapt_to(found, 0);
  }

  __device__ __forceinline__ void stage(const Chunk& chunk, const Chunk& next, Ring& ring) {
    if (chunk.starts_sums) summed_ = {};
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
      staging_.convert<false>(chunk, chunk, ring.data(), [&](const Piece& piece, bool is_target) {
        is_target ? found[1].add(piece) : found[0].add(piece);
        return unscaled(piece, round, is_target);
      });
      has_started_ = round + 1 < kRounds;
      if (round > 0 || !(is_trusted_ = adapt_to(found, weights_.bottom(launch_, chunk))))
        ring.publish({0, round++});
    }
  }

 private:
  __device__ __forceinline__ int exponent() const { return exponents_[0] + exponents_[1]; }

  __device__ __forceinline__ bool stage_scaled(const Chunk& chunk, const Chunk& next, char* slot) {
    constexpr Range kHalf{kHalfTop, kHalfBottom};
    Halver source(exponents_[0]), target(exponents_[1]);
    staging_.convert<true>(chunk, next, slot, [&](const Piece& piece, bool is_target) {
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

  const cuda::NamedBarrier barrier_{kProducerBarrier, kWarpgroup};
  const Launch& launch_;
  Staging staging_;
  LossyWeights weights_;
  int exponents_[2] = {};  // of the source and the target
  bool is_trusted_, has_started_ = false;
  Range summed_;  // of the products that the consumers' sums hold
};

}  // namespace jaxconv::conv::wgmma
