#pragma once

#include <sys/mman.h>

#include "device/arithmetic.h"

namespace jaxconv::cpu {

// XLA's large results are often fresh memory, and faulting it in 4 KB at a time costs more than a
// memory-bound kernel does. This is only advice, so a failure does not matter.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxconv::cpu
