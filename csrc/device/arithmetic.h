// Integer helpers for host and device code.
#pragma once

#include <cstdint>

// JAXCONV_KERNEL_INLINE marks code for CUDA and CPU kernels that CUDA's host side never calls.
// JAXCONV_KERNEL_CALL marks the same where it is too long to inline.
#if defined(__CUDACC__) || defined(__CUDACC_RTC__)
#define JAXCONV_INLINE __host__ __device__ __forceinline__
#define JAXCONV_KERNEL_INLINE __device__ __forceinline__
#define JAXCONV_KERNEL_CALL __device__ __noinline__
#else
#define JAXCONV_INLINE inline __attribute__((always_inline))
#define JAXCONV_KERNEL_INLINE JAXCONV_INLINE
#define JAXCONV_KERNEL_CALL __attribute__((noinline))
#endif

namespace jaxconv {

template <class A, class B>
JAXCONV_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
JAXCONV_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Rounds toward minus infinity. `b` is positive.
template <class A, class B>
JAXCONV_INLINE constexpr auto floor_div(A a, B b) {
  return a >= 0 ? a / b : -ceil_div(-a, b);
}

template <class A, class B>
JAXCONV_INLINE constexpr auto lesser(A a, B b) {
  return a < b ? a : b;
}

template <class A, class B>
JAXCONV_INLINE constexpr auto greater(A a, B b) {
  return a < b ? b : a;
}

// The least one that is at least n.
JAXCONV_INLINE constexpr int power_of_two_from(int n) {
  int power = 1;
  while (power < n) power *= 2;
  return power;
}

}  // namespace jaxconv
