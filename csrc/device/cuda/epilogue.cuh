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

  // Rounding the exponent moves a sigmoid by less than one rounding of 1.
  static __device__ __forceinline__ float sigmoid(float z) {
    if constexpr (sizeof(T) == 2)
      return 0.5f + 0.5f * approximate_tanh(0.5f * z);
    else
      return approximate_reciprocal(1 + approximate_exp2(-kLog2E * z));
  }
  static __device__ __forceinline__ float exp(float z) {
    return sizeof(T) == 2 ? __expf(z) : expf(z);
  }
  static __device__ __forceinline__ float erf(float z) { return erff(z); }
  static __device__ __forceinline__ float reciprocal(float z) { return approximate_reciprocal(z); }
};

// For 16-bit results, SiLU and GELU are h + h * tanh(u) of h = z / 2. A caller that can halve z for
// free saves a third of their instructions.
template <class T>
JAXCONV_INLINE constexpr float rescaling(Activation activation) {
  const bool is_tanh = activation == Activation::kSilu || activation == Activation::kGelu;
  return sizeof(T) == 2 && is_tanh ? 0.5f : 1;
}

// An Activator as a function of h = kScale * z. Its gradient is with respect to h.
template <Activation kKind, class T>
struct Rescaled {
  using Plain = Activator<kKind, Math<T>>;
  static constexpr float kScale = rescaling<T>(kKind);

  __device__ explicit Rescaled(Activator<kKind, Math<T>> plain) : plain_(plain) {}

  __device__ __forceinline__ float value(float h) const {
    if constexpr (kScale == 1) return plain_.value(h);
    return fmaf(h, approximate_tanh(h * factor<1>(h)), h);
  }

  __device__ __forceinline__ float gradient(float h, float dy) const {
    if constexpr (kScale == 1) return plain_.gradient(h, dy);
    const float t = approximate_tanh(h * factor<1>(h));
    return fmaf(dy, fmaf(h * factor<3>(h), fmaf(-t, t, 1), t), dy);
  }

 private:
  // u / h, or with kPower 3 the derivative of u.
  template <int kPower>
  static __device__ __forceinline__ float factor(float h) {
    if constexpr (kKind == Activation::kGelu)
      return fmaf(h * h, 4 * kPower * Plain::kCubic, Plain::kLinear);
    return 1;
  }

  const Plain plain_;
};

// kSize channels of a bias, or zeros if there is none. Kernels start their sums from it.
template <int kSize>
__device__ __forceinline__ Floats<kSize> load_bias(const Parameter& bias, int sample,
                                                   int64_t channel) {
  PendingElement pending[kSize];
#pragma unroll
  for (int i = 0; i < kSize; ++i) pending[i] = PendingElement::of(bias, sample, channel + i);
  Floats<kSize> values;
#pragma unroll
  for (int i = 0; i < kSize; ++i) values[i] = pending[i].value(bias, 0);
  return values;
}

// In place, with one branch for all values, or none if the activation is a constant.
template <class T, int kSize, int kCount = 1>
__device__ __forceinline__ void activate(Activation activation, double slope, Floats<kSize>* z) {
  with_activation<Math<T>>(activation, slope, [&](auto plain) {
    const Rescaled f(plain);
#pragma unroll
    for (int i = 0; i < kCount * kSize; ++i)
      z[i / kSize][i % kSize] = f.value(f.kScale * z[i / kSize][i % kSize]);
  });
}

// Turns each z into its gradient, given that of its activation as `dy(index)`.
template <class T, int kSize, int kCount = 1, class Incoming>
__device__ __forceinline__ void differentiate(Activation activation, double slope, Floats<kSize>* z,
                                              Incoming&& dy) {
  with_activation<Math<T>>(activation, slope, [&](auto f) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Floats<kSize> incoming = dy(i);
#pragma unroll
      for (int c = 0; c < kSize; ++c) z[i][c] = f.gradient(z[i][c], incoming[c]);
    }
  });
}

}  // namespace jaxconv::cuda
