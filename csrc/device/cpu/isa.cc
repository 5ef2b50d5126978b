#include "device/cpu/isa.h"

#include <cstdlib>
#include <string_view>

#include "device/arithmetic.h"
#include "device/error.h"

namespace jaxconv::cpu {
namespace {

Isa supported() {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::baseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::baseline;
#endif
}

Isa allowed() {
  const char* name = std::getenv("JAXCONV_CPU_ISA");
  if (!name || !*name) return Isa::avx512;
  for (Isa isa : {Isa::baseline, Isa::avx2, Isa::avx512}) {
    if (std::string_view(name) == kIsaNames[int(isa)]) return isa;
  }
  fail("JAXCONV_CPU_ISA must be baseline, avx2 or avx512, got '", name, "'");
}

}  // namespace

Isa best_isa() {
  static const Isa isa = lesser(supported(), allowed());
  return isa;
}

}  // namespace jaxconv::cpu
