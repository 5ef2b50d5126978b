// The epilogue on a thread's channels, whose parameters stay in registers.
#pragma once

#include "conv/depthwise/streamed/stream.cuh"

namespace jaxconv::conv::depthwise::streamed {

template <int kChannels>
class OwnEpilogue {
  using Values = cuda::Floats<kChannels>;
  static constexpr bool kScales = F::s.scales;

 public:
  __device__ __forceinline__ explicit OwnEpilogue(const Epilogue& from)
      : from_(from), activator_(from) {}

  __device__ __forceinline__ void load(int sample, int channel) {
    auto own = [&](const Parameter& p) {
      return cuda::load_parameter<kChannels>(p, sample, channel);
    };
    start_ = own(kScales ? from_.offset : from_.bias);
    if constexpr (kScales) scale_ = own(from_.scale), bias_ = own(from_.bias);
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      coefficients_[c] = cuda::coefficients_of(from_, sample, channel + c);
  }

  // What the sums begin with.
  __device__ __forceinline__ const Values& start() const { return start_; }

  __device__ __forceinline__ Values value(Values z) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      z[c] = activator_.value(kScales ? fmaf(z[c], scale_[c], bias_[c]) : z[c], coefficients_[c]);
    return z;
  }

  // Of z. No backward task has a scale.
  __device__ __forceinline__ Values gradient(Values z, const Values& dy) const {
    Coefficients unused{};
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      z[c] = activator_.gradient(z[c], dy[c], coefficients_[c], unused);
    return z;
  }

 private:
  const Epilogue& from_;
  const cuda::CompiledActivator<T> activator_;
  Values start_{}, scale_{}, bias_{};
  Coefficients coefficients_[kChannels] = {};
};

}  // namespace jaxconv::conv::depthwise::streamed
