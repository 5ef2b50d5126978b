// Takes a consumer's sums through the epilogue, in float32, and straight to global memory.
#pragma once

#include "conv/cuda/prologue.cuh"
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

// A lane's results as they are stored. They take the sums' registers until their mean is known.
class Results {
 public:
  __device__ __forceinline__ void add(int index, const Pair& y, bool exists) {
    values_[index] = cuda::unpack(cuda::pack<T>(y));
    if (exists) sum_ += values_[index], existing_[index / 32] |= 1u << index % 32;
  }

  __device__ __forceinline__ void write_moments(const Launch& launch, const Lane& lane) const {
    const float count = Lane::total(__popc(existing_[0]) + __popc(existing_[1])),
                share = cuda::approximate_reciprocal(fmaxf(count, 1));
    PartialMoments found[2];
#pragma unroll
    for (int c = 0; c < 2; ++c) found[c] = {Lane::total(sum_[c]) * share, 0, 0, count};
#pragma unroll
    for (int i = 0; i < 2 * Lane::kColumns; ++i) {
      PartialMoments& m = found[i % 2];
      const float deviation = values_[i / 2][i % 2] - m.centre;
      if (existing_[i / 64] & 1u << i / 2 % 32)
        m.deviations += deviation, m.squares = fmaf(deviation, deviation, m.squares);
    }
#pragma unroll
    for (PartialMoments& m : found)
      m.deviations = Lane::total(m.deviations), m.squares = Lane::total(m.squares);
    lane.write_partial<1>(launch, 0, found[0], found[1]);
  }

 private:
  Pair values_[Lane::kColumns], sum_{};
  uint32_t existing_[2] = {};
};

__device__ __forceinline__ void finish_forward(const Launch& launch, const Lane& lane,
                                               const Sums& sums, Feed& feed) {
  using Pending = cuda::PendingVector<2>;
  constexpr int kStages = kLayout.stages;
  const Epilogue& e = launch.epilogue;
  auto request = [&](int stage, const Parameter& from) {
    return kStages & stage ? Pending::of(from, lane.sample, lane.channel) : Pending{};
  };
  const Pending coming[] = {request(Epilogue::kOffset, e.offset),
                            request(Epilogue::kScale, e.scale), request(Epilogue::kBias, e.bias)};
  const Coefficients coefficients[] = {cuda::coefficients_of(e, lane.sample, lane.channel),
                                       cuda::coefficients_of(e, lane.sample, lane.channel + 1)};
  const Pair offset = coming[0].values(e.offset), scale = coming[1].values(e.scale),
             bias = coming[2].values(e.bias);
  const cuda::CompiledActivator<T> activator(e);
  Results results;
  lane.for_columns(sums, feed, [&](int index, int pixel, Pair z, const Pair* fed) {
    if (kStages & Epilogue::kOffset) z += offset;
    if (kStages & Epilogue::kScale) z = {z[0] * scale[0], z[1] * scale[1]};
    if (kStages & Epilogue::kBias) z += bias;
    if (kStages & Epilogue::kResidual) z += fed[0];
    const Pair y{activator.value(z[0], coefficients[0]), activator.value(z[1], coefficients[1])};
    if (kStages & Epilogue::kPreactivation) lane.store(e.preactivation.data, pixel, z);
    lane.store(launch.target, pixel, y);
    results.add(index, y, pixel >= 0);
  });
  if (kNeighbours & Neighbours::kMoments) results.write_moments(launch, lane);
}

// Back through the prologue of x.
__device__ __forceinline__ void finish_gradient(const Launch& launch, const Lane& lane,
                                                const Sums& sums, Feed& feed) {
  CompiledPrologue<T, kNeighbours, 2> prologue(launch.neighbours.prologue);
  prologue.load<2>(lane.sample, Lane::kChannels, [&](int) { return lane.channel; });
  lane.for_columns(sums, feed, [&](int, int pixel, Pair dh, const Pair* fed) {
    Pair dx = prologue.gradient(fed[0], dh, pixel >= 0);
    if (kNeighbours & Neighbours::kSkip) dx += fed[1];
    lane.store(launch.target, pixel, dx);
  });
  constexpr int kRows = kLayout.partial_floats;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const Pair& own = prologue.sums(row);
    lane.write_partial<kRows>(launch, row, Lane::total(own[0]), Lane::total(own[1]));
  }
}

__device__ __forceinline__ void finish(const Launch& launch, const Patch& patch, const Sums& sums,
                                       Feed& feed) {
  if constexpr (kNeighbours & Neighbours::kGradient)
    finish_gradient(launch, Lane(patch), sums, feed);
  else
    finish_forward(launch, Lane(patch), sums, feed);
}

}  // namespace jaxconv::conv::wgmma
