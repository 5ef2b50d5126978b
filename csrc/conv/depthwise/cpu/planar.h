// The unit of work that planar.cc hands to the vector kernels.
#pragma once

#include "conv/engine.h"
#include "device/cpu/isa.h"

namespace jaxconv::conv {

// Computes one channel of one sample, or of one instance of the kernel's gradient.
template <cpu::Isa>
void run_plane(const Pass& pass, const Tensors& tensors, int64_t index, int64_t channel);

}  // namespace jaxconv::conv
