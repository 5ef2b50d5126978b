// The activations on the device.
#pragma once

#include "device/activation.h"
#include "device/cuda/numeric.cuh"

namespace jaxconv::cuda {

// The functions that activations need, as accurate as results of type T can show.
template <class T>
struct Math {
  using Real = float;

  static __device__ __forceinline__ float sigmoid(float z) {
    if constexpr (sizeof(T) == 2)
      return 0.5f + 0.5f * approximate_tanh(0.5f * z);
    else
      return __fdividef(1, 1 + expf(-z));
  }
  static __device__ __forceinline__ float exp(float z) {
    return sizeof(T) == 2 ? __expf(z) : expf(z);
  }
  static __device__ __forceinline__ float erf(float z) { return erff(z); }
  // Unlike fmaxf, this keeps a NaN.
  static __device__ __forceinline__ float relu(float z) { return z < 0 ? 0 : z; }
  static __device__ __forceinline__ float where_positive(float z, float dy) {
    return z > 0 ? dy : 0;
  }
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

  __device__ explicit Rescaled(Activator<kKind, Math<T>>) {}

  static __device__ __forceinline__ float value(float h) {
    if constexpr (kScale == 1) return Plain::value(h);
    return fmaf(h, approximate_tanh(h * factor<1>(h)), h);
  }

  static __device__ __forceinline__ float gradient(float h, float dy) {
    if constexpr (kScale == 1) return Plain::gradient(h, dy);
    const float t = approximate_tanh(h * factor<1>(h));
    return fmaf(dy, fmaf(h * factor<3>(h), fmaf(-t, t, 1), t), dy);
  }

 private:
  // u / h, or with kPower 3 the derivative of u.
  template <int kPower>
  static __device__ __forceinline__ float factor(float h) {
    if constexpr (kKind == Activation::kSilu) return 1;
    return fmaf(h * h, 4 * kPower * Plain::kCubic, Plain::kLinear);
  }
};

template <class Plain, int kSize>
__device__ __forceinline__ Floats<kSize> activate(Plain activator, Floats<kSize> z) {
  const Rescaled f(activator);
#pragma unroll
  for (int i = 0; i < kSize; ++i) z[i] = f.value(f.kScale * z[i]);
  return z;
}

template <class Activator, int kSize>
__device__ __forceinline__ Floats<kSize> activation_gradient(Activator activator,
                                                             const Floats<kSize>& z,
                                                             Floats<kSize> dy) {
#pragma unroll
  for (int i = 0; i < kSize; ++i) dy[i] = activator.gradient(z[i], dy[i]);
  return dy;
}

}  // namespace jaxconv::cuda
