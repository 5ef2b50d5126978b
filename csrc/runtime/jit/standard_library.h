// NVRTC has no standard library. It gets this for <cstdint> and <type_traits>.
#ifndef JAXCONV_STANDARD_LIBRARY  // It has two names, so `#pragma once` would not do.
#define JAXCONV_STANDARD_LIBRARY

using int64_t = long;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

// One of JAXCONV_CONSTANTS.
struct Field {
  int value;

  template <class T, class = decltype(static_cast<T>(0))>  // not to a nested struct
  constexpr operator T() const {
    return T(value);
  }
};

namespace std {

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;

template <bool kIsTrue, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kIsTrue, class A, class B>
using conditional_t = typename conditional<kIsTrue, A, B>::type;

}  // namespace std

#endif
