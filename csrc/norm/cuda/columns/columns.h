// The columns kernel, from the host.
#pragma once

#include <optional>

#include "device/cuda/device.h"
#include "norm/cuda/columns/shape.h"
#include "norm/problem.h"

namespace jaxconv::norm::columns {

struct Columns {
  Shape shape;
  Layout layout;
  int64_t workspace_bytes;

  jit::Source source() const { return jit::source_of("norm/cuda/columns/kernel.cuh", shape); }
};

// Empty unless the problem is a batch norm: one sample, with a group for each channel. A sweep may
// force the number of `slabs`.
std::optional<Columns> choose_columns(const Problem& problem, const cuda::Device& device,
                                      int64_t workspace_bytes, int slabs = 0);

void run(const Problem& problem, const Columns& columns, Workspace workspace,
         const Context& context);

}  // namespace jaxconv::norm::columns
