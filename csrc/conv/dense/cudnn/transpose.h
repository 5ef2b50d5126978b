#pragma once

#include "device/context.h"
#include "device/dtype.h"

namespace jaxconv::conv {

struct Transposition {
  const void* from;  // [rows][columns]
  void* to;
  int64_t rows, columns;
  DType dtype;
};

// For matrices as small as a depthwise kernel.
void transpose_matrix(const Transposition& transposition, const Context& context);

}  // namespace jaxconv::conv
