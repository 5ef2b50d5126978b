// A call's activation on vectors.
#pragma once

#include "device/cpu/simd.h"
#include "device/stages.h"

namespace jaxconv::cpu {
inline namespace JAXCONV_ISA {

// It branches for each vector. That is predicted, and spares the build a copy of every loop for
// each activation.
template <class Real>
class AnyActivator {
  using Math = Simd<Real>;
  using V = typename Math::V;

 public:
  JAXCONV_INLINE explicit AnyActivator(const Epilogue& e)
      : kind_(e.program.name), slope_(e.slope) {}

  JAXCONV_INLINE V value(V z) const {
    with_activation<Math>(kind_, slope_, [&](auto f) { z = f.value(z); });
    return z;
  }

  JAXCONV_INLINE V gradient(V z, V dy) const {
    with_activation<Math>(kind_, slope_, [&](auto f) { dy = f.gradient(z, dy); });
    return dy;
  }

 private:
  const Activation kind_;
  const double slope_;
};

}  // namespace JAXCONV_ISA
}  // namespace jaxconv::cpu
