// The fused activations and their gradients, for every backend.
//
// `Math` supplies sigmoid, exp, erf, relu and where_positive for the value type V, which is a
// scalar on the GPU and a SIMD vector on the CPU.
#pragma once

#include <ostream>
#include <string_view>

#include "device/arithmetic.h"
#include "device/error.h"

namespace jaxconv {

enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluExact };

inline constexpr std::string_view kActivationNames[] = {"none", "relu", "silu", "gelu",
                                                        "gelu_exact"};

inline Activation parse_activation(std::string_view name) {
  for (int i = 0; i <= int(Activation::kGeluExact); ++i) {
    if (kActivationNames[i] == name) return Activation(i);
  }
  fail("unknown activation '", name, "'");
}

inline std::ostream& operator<<(std::ostream& out, Activation activation) {
  return out << kActivationNames[int(activation)];
}

template <Activation kKind, class Math>
struct Activator {
  using Real = typename Math::Real;

  // GELU's tanh form is z * sigmoid(kLinear * z + kCubic * z^3).
  static constexpr Real kLinear = 1.5957691216057308, kCubic = 0.044715 * 1.5957691216057308;
  static constexpr Real kHalf = 0.5;
  static constexpr Real kRootHalf = 0.7071067811865476, kGaussianPeak = 0.3989422804014327;

  template <class V>
  static JAXCONV_KERNEL_INLINE V value(V z) {
    if constexpr (kKind == Activation::kNone) {
      return z;
    } else if constexpr (kKind == Activation::kRelu) {
      return Math::relu(z);
    } else if constexpr (kKind == Activation::kSilu) {
      return z * Math::sigmoid(z);
    } else if constexpr (kKind == Activation::kGelu) {
      return z * Math::sigmoid(z * (kLinear + kCubic * z * z));
    } else {
      return z * (kHalf + kHalf * Math::erf(kRootHalf * z));
    }
  }

  // dy times the derivative at z. For ReLU, z may also be the output.
  template <class V>
  static JAXCONV_KERNEL_INLINE V gradient(V z, V dy) {
    if constexpr (kKind == Activation::kNone) {
      return dy;
    } else if constexpr (kKind == Activation::kRelu) {
      return Math::where_positive(z, dy);
    } else if constexpr (kKind == Activation::kSilu) {
      const V s = Math::sigmoid(z);
      return dy * (s + z * (s - s * s));
    } else if constexpr (kKind == Activation::kGelu) {
      const V square = z * z;
      const V s = Math::sigmoid(z * (kLinear + kCubic * square));
      return dy * (s + z * (s - s * s) * (kLinear + Real(3) * kCubic * square));
    } else {
      const V density = kGaussianPeak * Math::exp(-kHalf * z * z);
      return dy * (kHalf + kHalf * Math::erf(kRootHalf * z) + z * density);
    }
  }
};

// Calls `body` with the Activator of a run-time activation, so that its loops hold no branch.
template <class Math, class Body>
JAXCONV_KERNEL_INLINE void with_activation(Activation activation, Body&& body) {
  switch (activation) {
    case Activation::kNone: return body(Activator<Activation::kNone, Math>{});
    case Activation::kRelu: return body(Activator<Activation::kRelu, Math>{});
    case Activation::kSilu: return body(Activator<Activation::kSilu, Math>{});
    case Activation::kGelu: return body(Activator<Activation::kGelu, Math>{});
    case Activation::kGeluExact: return body(Activator<Activation::kGeluExact, Math>{});
  }
}

}  // namespace jaxconv
