// Spreads work over XLA's threads, and adds up what they summed.
#pragma once

#include <cstdint>
#include <functional>

#include "device/context.h"
#include "device/parameter.h"

namespace jaxconv::cpu {

// Runs tasks [0, count) on XLA's pool and on this thread, and returns when all are done. Callers
// cut their work by the problem alone, so results do not depend on the number of threads.
// A task must not throw.
void parallel_for(const Context& context, int64_t count, const std::function<void(int64_t)>& task);

// Adds up sums[instance][rows][gradient.size], of float32 or float64, in a fixed order. With one
// row, `sums` may be the gradient itself.
void add_partial_sums(const void* sums, int64_t rows, DType dtype, const Parameter& gradient,
                      const Context& context);

}  // namespace jaxconv::cpu
