// Makes calls harder than XLA usually does, for the tests.
#pragma once

#include <atomic>

#include "runtime/target.h"

namespace jaxconv::testing {

// With JAXCONV_POISON set, results and workspace start as NaN, so that what is never written shows.
void poison_if_asked(const Call& call, const Context& context);

// From now on, calls get views at random offsets, and results that overlap operands. 0 ends that.
void displace_buffers(unsigned seed);

// False if displacing was not asked for.
bool run_displaced(const Target& target, const Call& call, const Context& context);

// While set, there is no memory to time or audit plans in, as on a full GPU.
inline std::atomic<bool> is_memory_withheld = false;

}  // namespace jaxconv::testing
