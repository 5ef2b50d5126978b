#pragma once

#include "conv/geometry.h"
#include "device/context.h"

namespace jaxconv::conv {

// Copies one instance of a kernel from the layout of one geometry to that of another.
void transpose_kernel(const Geometry& from, const void* source, const Geometry& to, void* target,
                      DType dtype, const Context& context);

}  // namespace jaxconv::conv
