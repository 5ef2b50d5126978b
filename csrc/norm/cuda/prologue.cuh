// The prologue that a norm's kernel is compiled for, and its derivative. Only for NVRTC.
#pragma once

#include "device/cuda/activator.cuh"
#include "norm/problem.h"

namespace jaxconv::norm {

inline constexpr int kInputCoefficients = cuda::kPrologueProgram.coefficients;
inline constexpr bool kHasPrologue =
    cuda::kPrologueProgram.size || cuda::kPrologueProgram.name != Activation::kNone;

// On a thread's channels, whose parameters and sums stay in registers. Without a
// prologue, it passes everything on and costs nothing.
template <int kChannels>
class CompiledPrologue {
 public:
  __device__ __forceinline__ explicit CompiledPrologue(const Prologue& prologue)
      : prologue_(prologue), activator_(prologue.slope), derivative_(prologue.slope) {}

  // It also clears the sums.
  template <class ChannelOf>
  __device__ __forceinline__ void load(int sample, ChannelOf&& channel_of) {
#pragma unroll
    for (int i = 0; i < kChannels * kHasPrologue; ++i) {
      bias_[i] = cuda::load_parameter<1>(prologue_.bias, sample, channel_of(i))[0];
      coefficients_[i] =
          cuda::coefficients_of<kInputCoefficients>(prologue_, sample, channel_of(i));
      sums_[i] = {};
    }
  }

  // Fused with the subtraction of the mean, its last product would not cancel a constant channel.
  __device__ __forceinline__ float operator()(float x, int own) const {
    return kHasPrologue ? __fadd_rn(activator_.value(x + bias_[own], coefficients_[own]), 0) : x;
  }

  template <int kSize>
  __device__ __forceinline__ cuda::Floats<kSize> operator()(cuda::Floats<kSize> x) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) x[i] = (*this)(x[i], i % kChannels);
    return x;
  }

  // Of x, for that of its result. It adds to the sums.
  __device__ __forceinline__ float gradient(float x, float dh, int own) {
    if (!kHasPrologue) return dh;
    return derivative_.gradient(x + bias_[own], dh, coefficients_[own], sums_[own]);
  }

  __device__ __forceinline__ const auto& sums() const { return sums_; }

 private:
  const Prologue& prologue_;
  const cuda::CompiledActivator<float, cuda::kPrologueProgram> activator_;
  const cuda::CompiledActivator<float, cuda::kDerivativeProgram> derivative_;
  float bias_[kChannels];
  Coefficients coefficients_[kChannels], sums_[kChannels];
};

// For a keeper, which needs it for only a few values of its channel.
__device__ __forceinline__ auto prologue_of_channel(const Prologue& from, int sample, int channel) {
  CompiledPrologue<1> prologue(from);
  prologue.load(sample, [&](int) { return channel; });
  return prologue;
}

}  // namespace jaxconv::norm
