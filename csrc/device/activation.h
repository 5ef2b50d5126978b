// The fused activations, for every back end. A new one is a row of the table and an Activator.
#pragma once

#include "device/arithmetic.h"

// Exported programs store the names.
#define JAXCONV_ACTIVATIONS(ROW) \
  ROW(kNone, "none")             \
  ROW(kRelu, "relu")             \
  ROW(kSilu, "silu")             \
  ROW(kGelu, "gelu")             \
  ROW(kGeluExact, "gelu_exact")  \
  ROW(kHardSwish, "hard_swish")  \
  ROW(kRelu6, "relu6")           \
  ROW(kLeakyRelu, "leaky_relu")  \
  ROW(kElu, "elu")               \
  ROW(kMish, "mish")

namespace jaxconv {

#define JAXCONV_ROW(kind, name) kind,
enum class Activation { JAXCONV_ACTIVATIONS(JAXCONV_ROW) };
#undef JAXCONV_ROW

// Has `value(z)`, and `gradient(z, dy)`, which is dy times the derivative at z.
// Math::V is a float on the GPU and a SIMD vector on the CPU, and Math has its sigmoid, exp, erfc
// and reciprocal.
template <Activation kKind, class Math, class V = typename Math::V,
          class Real = typename Math::Real>
struct Activator;

template <class Math, class V, class Real>
struct Activator<Activation::kNone, Math, V, Real> {
  static JAXCONV_KERNEL_INLINE V value(V z) { return z; }
  static JAXCONV_KERNEL_INLINE V gradient(V, V dy) { return dy; }
};

// Its gradient may be given the output in place of z.
template <class Math, class V, class Real>
struct Activator<Activation::kRelu, Math, V, Real> {
  static JAXCONV_KERNEL_INLINE V value(V z) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(z));  // one instruction
    return z;
#else
    return z < 0 ? V{} : z;
#endif
  }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) { return z > 0 ? dy : V{}; }
};

template <class Math, class V, class Real>
struct Activator<Activation::kSilu, Math, V, Real> {
  static JAXCONV_KERNEL_INLINE V value(V z) { return z * Math::sigmoid(z); }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    const V s = Math::sigmoid(z);
    return dy * (s + z * (s - s * s));
  }
};

// The tanh form.
template <class Math, class V, class Real>
struct Activator<Activation::kGelu, Math, V, Real> {
  static constexpr Real kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;

  static JAXCONV_KERNEL_INLINE V gate(V z) { return Math::sigmoid(z * (kLinear + kCubic * z * z)); }
  static JAXCONV_KERNEL_INLINE V value(V z) { return z * gate(z); }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    const V s = gate(z);
    return dy * (s + z * (s - s * s) * (kLinear + Real(3) * kCubic * z * z));
  }
};

template <class Math, class V, class Real>
struct Activator<Activation::kGeluExact, Math, V, Real> {
  static constexpr Real kHalf = 0.5, kRootHalf = 0.7071067811865476, kPeak = 0.3989422804014327;

  static JAXCONV_KERNEL_INLINE V gate(V z) { return kHalf * Math::erfc(-kRootHalf * z); }
  static JAXCONV_KERNEL_INLINE V value(V z) { return z * gate(z); }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    return dy * (gate(z) + z * kPeak * Math::exp(-kHalf * z * z));
  }
};

template <class Math, class V, class Real>
struct Activator<Activation::kHardSwish, Math, V, Real> {
  static constexpr Real kHalf = 0.5, kSixth = 1.0 / 6, kThird = 1.0 / 3;

  static JAXCONV_KERNEL_INLINE V value(V z) {
    return z >= 3 ? z : z * (z <= -3 ? V{} : kHalf + kSixth * z);
  }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    return z >= 3 ? dy : dy * (z <= -3 ? V{} : kHalf + kThird * z);
  }
};

template <class Math, class V, class Real>
struct Activator<Activation::kRelu6, Math, V, Real> {
  static JAXCONV_KERNEL_INLINE V value(V z) { return z < 0 ? V{} : z > 6 ? V{} + 6 : z; }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) { return z > 0 ? (z < 6 ? dy : V{}) : V{}; }
};

template <class Math, class V, class Real>
struct Activator<Activation::kLeakyRelu, Math, V, Real> {
  Real slope;

  JAXCONV_KERNEL_INLINE V value(V z) const { return z >= 0 ? z : slope * z; }
  JAXCONV_KERNEL_INLINE V gradient(V z, V dy) const { return z >= 0 ? dy : slope * dy; }
};

template <class Math, class V, class Real>
struct Activator<Activation::kElu, Math, V, Real> {
  // Nearer to 0, exp(z) - 1 cancels, and so many terms of its series are more accurate.
  static constexpr Real kNear = -0.5;
  static constexpr int kTerms = sizeof(Real) == 8 ? 15 : 8;

  template <int kTerm>
  static JAXCONV_KERNEL_INLINE V series_from(V z) {
    if constexpr (kTerm == kTerms)
      return z * Real(1.0 / kTerm);
    else
      return z * Real(1.0 / kTerm) * (1 + series_from<kTerm + 1>(z));
  }

  static JAXCONV_KERNEL_INLINE V value(V z) {
    const V series = z + z * series_from<2>(z);
    return z > 0 ? z : z > kNear ? series : Math::exp(z) - 1;
  }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) { return z > 0 ? dy : dy * Math::exp(z); }
};

// With e = exp(z) and n = e (e + 2), its gate tanh(softplus(z)) is n / (n + 2).
template <class Math, class V, class Real>
struct Activator<Activation::kMish, Math, V, Real> {
  // From here on the gate rounds to 1, and n would soon overflow.
  static JAXCONV_KERNEL_INLINE V capped(V z) { return z > 20 ? V{} + 20 : z; }

  static JAXCONV_KERNEL_INLINE V value(V z) {
    const V e = Math::exp(capped(z)), n = e * (e + 2);
    return z * (n * Math::reciprocal(n + 2));
  }
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    const V e = Math::exp(capped(z)), n = e * (e + 2), r = Math::reciprocal(n + 2);
    return dy * (r * (n + 4 * capped(z) * (n - e) * r));
  }
};

// Only a leaky ReLU reads `slope`.
template <Activation kKind, class Math>
JAXCONV_KERNEL_INLINE Activator<kKind, Math> activator_of([[maybe_unused]] double slope) {
  if constexpr (kKind == Activation::kLeakyRelu)
    return {typename Math::Real(slope)};
  else
    return {};
}

// Calls `body` with the Activator of a run-time activation, so that its loops hold no branch.
template <class Math, class Body>
JAXCONV_KERNEL_INLINE void with_activation(Activation activation, double slope, Body&& body) {
#define JAXCONV_ROW(kind, name) \
  case Activation::kind: return body(activator_of<Activation::kind, Math>(slope));
  switch (activation) { JAXCONV_ACTIVATIONS(JAXCONV_ROW) }
#undef JAXCONV_ROW
}

}  // namespace jaxconv
