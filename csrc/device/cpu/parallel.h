#pragma once

#include <cstdint>
#include <functional>

#include "device/context.h"

namespace jaxconv::cpu {

// Runs tasks [0, count) on XLA's pool and on this thread, and returns when all are done. Callers
// cut their work by the problem alone, so results do not depend on the number of threads.
// A task must not throw.
void parallel_for(const Context& context, int64_t count, const std::function<void(int64_t)>& task);

}  // namespace jaxconv::cpu
