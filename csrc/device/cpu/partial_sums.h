#pragma once

#include "device/context.h"
#include "device/parameter.h"

namespace jaxconv::cpu {

// Adds up sums[instance][rows][gradient.size], of float32 or float64, in a fixed order. With one
// row, `sums` may be the gradient itself.
void add_partial_sums(const void* sums, int64_t rows, DType dtype, const Parameter& gradient,
                      const Context& context);

}  // namespace jaxconv::cpu
