// The element types that the vector kernels are compiled for.
#pragma once

#include "device/cpu/simd.h"
#include "norm/engine.h"

namespace jaxconv::norm {
inline namespace JAXCONV_ISA {

// In place of an element type: the tensors have several, so each access asks for its own.
struct Mixed {};

// Calls `body` with the Tag of all of a call's tensors.
template <class Body>
JAXCONV_INLINE void with_data(const Problem& p, Body&& body) {
  p.dtype == p.result_dtype ? cpu::with_dtype(p.dtype, body) : body(Tag<Mixed>{});
}

// Calls `body` with the Tag of one tensor's elements.
template <class T, class Body>
JAXCONV_INLINE auto with_elements(DType dtype, Body&& body) {
  if constexpr (!std::is_same_v<T, Mixed>) {
    return body(Tag<T>{});
  } else {
    if (dtype == DType::kFloat32) return body(Tag<float>{});
    return dtype == DType::kFloat16 ? body(Tag<cpu::Float16>{}) : body(Tag<cpu::BFloat16>{});
  }
}

}  // namespace JAXCONV_ISA
}  // namespace jaxconv::norm
