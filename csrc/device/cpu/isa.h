// Files named *_simd.cc are compiled once for each instruction set, and chosen at run time.
//
// The linker keeps any one copy of an inline function. So all that such a file defines or uses must
// be in its instruction set's namespace, in an unnamed one, or always inlined.
#pragma once

#include <type_traits>

namespace jaxconv::cpu {

enum class Isa { baseline, avx2, avx512 };

inline constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};

// The best that the processor has, or the environment variable JAXCONV_CPU_ISA if that is less.
Isa best_isa();

template <class Body>
void with_best_isa(Body&& body) {
  [[maybe_unused]] const Isa isa = best_isa();
#ifdef __x86_64__
  if (isa == Isa::avx512) return body(std::integral_constant<Isa, Isa::avx512>{});
  if (isa == Isa::avx2) return body(std::integral_constant<Isa, Isa::avx2>{});
#endif
  body(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace jaxconv::cpu
