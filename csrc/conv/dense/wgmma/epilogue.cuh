// Takes a consumer's sums through the epilogue, in float32, and straight to global memory.
#pragma once

#include "conv/dense/finish.cuh"
#include "conv/dense/wgmma/fp8.cuh"
#include "conv/dense/wgmma/lane.cuh"
#include "device/moments.h"

namespace jaxconv::conv::wgmma {

// `of_weights` has the exponents of this lane's two channels.
__device__ __forceinline__ void unscale_fp8(const Launch& launch, const Patch& patch,
                                            int2 of_weights, Sums& sums) {
  constexpr int kColumns = kLayout.tile_columns(), kOwn = ceil_div(kColumns, kWarp);
  const int lane = threadIdx.x % kWarp;
  const float upper = power_of_two(-of_weights.x), lower = power_of_two(-of_weights.y);
  float own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    own[i] = power_of_two(-exponent_at<false>(launch, patch.pixel_of(i * kWarp + lane)));
  // With the lesser factor first, a sum neither overflows nor loses a bit on the way.
  auto times = [](float sum, float a, float b) { return sum * fminf(a, b) * fmaxf(a, b); };
#pragma unroll
  for (int column = 0; column < kColumns; column += kGroupColumns) {
    const int owner = column % kWarp + lane % 4 * 2;
    const float even = __shfl_sync(cuda::kAllLanes, own[column / kWarp], owner),
                odd = __shfl_sync(cuda::kAllLanes, own[column / kWarp], owner + 1);
    float4& s = sums[column / kGroupColumns];
    s = {times(s.x, even, upper), times(s.y, odd, upper), times(s.z, even, lower),
         times(s.w, odd, lower)};
  }
}

// Whether the epilogue is worth unrolling.
constexpr bool is_short(const Program& program) {
  return !program.size && program.name <= Activation::kSilu;
}

// Of a lane's two channels of the results, as they are stored. Their centre is the patch's first.
// If that is an outlier, the variance loses 8 bits at most, which leaves it 5 more than the
// results.
class Moments {
 public:
  __device__ __forceinline__ void add(const Stretch& s) {
    if (count_ == 0 && s.existing) centre_on(s, __ffs(s.existing) - 1);
    count_ += __popc(s.existing);
#pragma unroll
    for (int i = 0; i < 2 * Stretch::kColumns; ++i) {
      PartialMoments& m = found_[i % 2];
      const float deviation = s.values[i / 2][i % 2] - m.centre;
      if (s.pixels[i / 2] >= 0)
        m.deviations += deviation, m.squares = fmaf(deviation, deviation, m.squares);
    }
  }

  __device__ __forceinline__ void write(const Launch& launch, const Lane& lane) {
#pragma unroll
    for (PartialMoments& m : found_)
      m = {m.centre, Lane::total(m.deviations), Lane::total(m.squares), float(count_)};
    lane.write_partial<1>(launch, 0, found_[0], found_[1]);
  }

 private:
  __device__ __forceinline__ void centre_on(const Stretch& s, int column) {
    Pair own;
    branch_to<0, Stretch::kColumns>(column / kGroupColumns * 2 + column % 2, [&](int i) {
      own = {cuda::pinned(s.values[i][0]), cuda::pinned(s.values[i][1])};
    });
#pragma unroll
    for (int c = 0; c < 2; ++c)
      found_[c].centre = __shfl_sync(cuda::kAllLanes, own[c], column % kGroupColumns / 2, 4);
  }

  PartialMoments found_[2] = {};
  int count_ = 0;
};

// A column of a stretch, as conv/dense/finish.cuh wants it. The feed has brought what it reads.
struct Place {
  const Lane& lane;
  const Stretch& stretch;
  int column;

  __device__ __forceinline__ bool exists() const { return stretch.pixels[column] >= 0; }
  __device__ __forceinline__ Pair read(const Tensor&, Read which) const {
    return stretch.read(int(which), column);
  }
  __device__ __forceinline__ void write(void* tensor, const Pair& values) const {
    lane.store(tensor, stretch.pixels[column], values);
  }
};

// Both kinds ask for their parameters before the products. L1 answers loads in order, so even a hit
// waits for the copies from DRAM that the producer has started.
class Forward {
  using Pending = cuda::PendingVector<2>;
  static constexpr int kStages = kLayout.stages;
  static constexpr bool kHasMoments = kNeighbours & Neighbours::kMoments;

 public:
  __device__ __forceinline__ Forward(const Launch& launch, const Patch& patch)
      : launch_(launch), e_(launch.epilogue), lane_(patch) {
    auto request = [&](bool is_there, const Parameter& from) {
      return is_there ? Pending::of(from, lane_.sample, lane_.channel) : Pending{};
    };
    offset_ = request(kStages & Epilogue::kOffset, e_.offset);
    scale_ = request(kStages & Epilogue::kScale, e_.scale);
    bias_ = request(kStages & Epilogue::kBias, e_.bias);
#pragma unroll
    for (int k = 0; k < kMaxCoefficients; ++k)
      coefficients_[k] = request(k < cuda::kCoefficients, e_.coefficients[k]);
  }

  __device__ __forceinline__ void finish(const Sums& sums, Feed& feed) const {
    const Pair offset = offset_.values(e_.offset), scale = scale_.values(e_.scale),
               bias = bias_.values(e_.bias);
    Coefficients coefficients[2];
#pragma unroll
    for (int i = 0; i < 2 * kMaxCoefficients; ++i)
      coefficients[i % 2].value[i / 2] = coefficients_[i / 2].values(e_.coefficients[i / 2])[i % 2];
    Moments moments;
    lane_.for_stretches<is_short(cuda::kProgram)>(sums, feed, [&](Stretch& s) {
#pragma unroll
      for (int i = 0; i < Stretch::kColumns; ++i) {
        Pair z = s.values[i];
        if (kStages & Epilogue::kOffset) z += offset;
        if (kStages & Epilogue::kScale) z = {z[0] * scale[0], z[1] * scale[1]};
        if (kStages & Epilogue::kBias) z += bias;
        const Place place{lane_, s, i};
        const Pair y = activate<T, kStages>(e_, place, z, [&](int c) { return coefficients[c]; });
        place.write(launch_.target, y);
        if (kHasMoments) s.values[i] = cuda::unpack(cuda::pack<T>(y));
      }
      if (kHasMoments) moments.add(s);
    });
    if (kHasMoments) moments.write(launch_, lane_);
  }

 private:
  const Launch& launch_;
  const Epilogue& e_;
  const Lane lane_;
  Pending offset_, scale_, bias_, coefficients_[kMaxCoefficients];
};

// Back through the prologue of x.
class Gradient {
 public:
  __device__ __forceinline__ Gradient(const Launch& launch, const Patch& patch)
      : launch_(launch), lane_(patch), prologue_(launch.neighbours.prologue) {
    prologue_.load<2>(lane_.sample, Lane::kChannels, [&](int) { return lane_.channel; });
  }

  __device__ __forceinline__ void finish(const Sums& sums, Feed& feed) {
    constexpr bool kIsUnrolled = !kIsScaled && is_short(kPrologueProgram);
    lane_.for_stretches<kIsUnrolled>(sums, feed, [&](const Stretch& s) {
#pragma unroll
      for (int i = 0; i < Stretch::kColumns; ++i)
        finish_gradient<kNeighbours>(launch_, Place{lane_, s, i}, prologue_, s.values[i]);
    });
    constexpr int kRows = kLayout.partial_floats;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Pair& own = prologue_.sums(row);
      lane_.write_partial<kRows>(launch_, row, Lane::total(own[0]), Lane::total(own[1]));
    }
  }

 private:
  const Launch& launch_;
  const Lane lane_;
  CompiledPrologue<T, kNeighbours, 2> prologue_;
};

using Finisher = std::conditional_t<bool(kNeighbours& Neighbours::kGradient), Gradient, Forward>;

}  // namespace jaxconv::conv::wgmma
