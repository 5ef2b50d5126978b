// The epilogue on the GPU, forward and backward, for results of type T.
#pragma once

#include "device/cuda/numeric.cuh"
#include "device/stages.h"

namespace jaxconv::cuda {

// The functions that activations need, as accurate as results of type T can show.
template <class T>
struct Math {
  using Real = float;
  using V = float;
  static constexpr float kLog2E = 1.4426950408889634;

  // Not from the hardware's tanh, whose error is absolute, and so swamps the negative tail.
  static __device__ __forceinline__ float sigmoid(float z) {
    return approximate_reciprocal(1 + approximate_exp2(-kLog2E * z));
  }
  static __device__ __forceinline__ float exp(float z) {
    return sizeof(T) == 2 ? __expf(z) : expf(z);
  }
  static __device__ __forceinline__ float erfc(float z) { return erfcf(z); }
  static __device__ __forceinline__ float reciprocal(float z) { return approximate_reciprocal(z); }
};

// kSize channels of a parameter, or `otherwise` if there is none.
template <int kSize>
__device__ __forceinline__ Floats<kSize> load_parameter(const Parameter& from, int sample,
                                                        int64_t channel, float otherwise = 0) {
  PendingElement pending[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) pending[i] = PendingElement::of(from, sample, channel + i);
  Floats<kSize> values;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = pending[i].value(from, otherwise);
  return values;
}

// sums = (sums + offset) * scale + bias, for those of `stages`, on a warp's 16 x 8 matrices from
// the tensor cores. Each lane loads two columns' parameters and shuffles pass them on, so the warp
// waits for memory once. `channel_of(column)` must give a valid channel for any column below 64.
template <int kRows, int kColumns, class ChannelOf>
__device__ __forceinline__ void apply_parameters(const Epilogue& epilogue, int stages, int sample,
                                                 ChannelOf&& channel_of,
                                                 float4 (&sums)[kRows][kColumns]) {
  constexpr int kLanesPerRow = 4;
  static_assert(kColumns * kLanesPerRow <= kWarp);
  const int lane = threadIdx.x % kWarp;
  struct Pair {
    PendingElement even, odd;
  };
  auto load = [&](int stage, const Parameter& from) -> Pair {
    if (!(stages & stage)) return {};
    return {PendingElement::of(from, sample, channel_of(2 * lane)),
            PendingElement::of(from, sample, channel_of(2 * lane + 1))};
  };
  auto apply = [&](int stage, const Parameter& from, Pair loaded) {
    if (!(stages & stage)) return;
    auto step = [&](float sum, float p) { return stage == Epilogue::kScale ? sum * p : sum + p; };
    const float2 own{loaded.even.value(from, 0), loaded.odd.value(from, 0)};
#pragma unroll
    for (int n = 0; n < kColumns; ++n) {
      const int owner = n * kLanesPerRow + lane % kLanesPerRow;
      const float even = __shfl_sync(kAllLanes, own.x, owner);
      const float odd = __shfl_sync(kAllLanes, own.y, owner);
#pragma unroll
      for (int m = 0; m < kRows; ++m) {
        float4& s = sums[m][n];
        s = {step(s.x, even), step(s.y, odd), step(s.z, even), step(s.w, odd)};
      }
    }
  };
  const Pair offset = load(Epilogue::kOffset, epilogue.offset);
  const Pair scale = load(Epilogue::kScale, epilogue.scale);
  const Pair bias = load(Epilogue::kBias, epilogue.bias);
  apply(Epilogue::kOffset, epilogue.offset, offset);
  apply(Epilogue::kScale, epilogue.scale, scale);
  apply(Epilogue::kBias, epilogue.bias, bias);
}

}  // namespace jaxconv::cuda
