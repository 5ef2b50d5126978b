// Takes a consumer's sums through the epilogue, in float32, and straight to global memory.
//
// A lane has two neighbouring channels, so their parameters take few registers, and a warp writes
// whole sectors. Each lane works out the pixels of every 32nd column, and shuffles pass those on.
#pragma once

#include "conv/dense/wgmma/feed.cuh"
#include "conv/dense/wgmma/fp8.cuh"
#include "device/cuda/activator.cuh"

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

__device__ __forceinline__ void finish(const Launch& launch, const Patch& patch, const Sums& sums,
                                       Feed& feed) {
  using Pair = cuda::Floats<2>;
  using Pending = cuda::PendingVector<2>;
  constexpr int kStages = kLayout.stages, kSamples = kLayout.samples;
  constexpr int kLaneColumns = kLayout.tile_columns() / 4, kOfSlot = Feed::kSlotColumns / 4,
                kOfWarp = kWarp / 4;
  const Epilogue& e = launch.epilogue;
  const int lane = threadIdx.x % kWarp, own = patch.band * kBand + threadIdx.x % kWarpgroup / 4 * 2;
  const int channel = patch.group * kTargetChannels + lesser(own, kTargetChannels - 2),
            sample = patch.instance * kSamples;
  const bool has_channels = kTargetChannels % (kBands * kBand) == 0 || own < kTargetChannels;
  auto store = [&](void* tensor, int pixel, const Pair& values) {
    const auto packed = cuda::pack<T>(values);
    cuda::store_row<kTargetPixelBytes>(static_cast<char*>(tensor) + channel * sizeof(T),
                                       has_channels ? pixel : -1,
                                       reinterpret_cast<const cuda::Word<sizeof(packed)>&>(packed));
  };
  auto request = [&](int stage, const Parameter& from) {
    return kStages & stage ? Pending::of(from, sample, channel) : Pending{};
  };
  const Pending coming[] = {request(Epilogue::kOffset, e.offset),
                            request(Epilogue::kScale, e.scale), request(Epilogue::kBias, e.bias)};
  const Coefficients coefficients[] = {cuda::coefficients_of(e, sample, channel),
                                       cuda::coefficients_of(e, sample, channel + 1)};
  const Pair offset = coming[0].values(e.offset), scale = coming[1].values(e.scale),
             bias = coming[2].values(e.bias);
  const cuda::CompiledActivator<T> activator(e);

  int pixels = 0;
  const char* residuals = nullptr;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const int column = i / 2 * kGroupColumns + i % 2;  // of lane 0
    if (i % kOfWarp == 0) pixels = patch.pixel_of(column + lane);
    if (Feed::kResidualSlots && i % kOfSlot == 0) residuals = feed.await_residual();
    Pair z = i % 2 ? Pair{sums[i / 2].y, sums[i / 2].w} : Pair{sums[i / 2].x, sums[i / 2].z};
    if (kStages & Epilogue::kOffset) z += offset;
    if (kStages & Epilogue::kScale) z = {z[0] * scale[0], z[1] * scale[1]};
    if (kStages & Epilogue::kBias) z += bias;
    if (kStages & Epilogue::kResidual)
      z +=
          cuda::load<2>(reinterpret_cast<const T*>(residuals + i % kOfSlot * Feed::kResidualPitch));
    const Pair y{activator.value(z[0], coefficients[0]), activator.value(z[1], coefficients[1])};
    const int pixel = __shfl_sync(cuda::kAllLanes, pixels, column % kWarp + lane % 4 * 2);
    if (kStages & Epilogue::kPreactivation) store(e.preactivation.data, pixel, z);
    store(launch.target, pixel, y);
    if (Feed::kResidualSlots && ((i + 1) % kOfSlot == 0 || i + 1 == kLaneColumns))
      __syncwarp(), feed.refill();
  }
}

}  // namespace jaxconv::conv::wgmma
