// The units of work that engine.cc hands to the vector kernels.
#pragma once

#include "conv/engine.h"
#include "device/cpu/isa.h"

namespace jaxconv::conv {

// A stretch along the last axis of one sample, for some channels. It lies in the tensor that the
// pass writes, or in the output's gradient if the pass writes the kernel's.
struct Stretch {
  // The sample's. A kernel's gradient is in the accumulator's dtype, and is added to.
  Tensors tensors;
  int64_t outer[2];  // the position along the first two axes
  int64_t begin, end, first_channel, end_channel;
};

template <cpu::Isa>
void run_stretch(const Pass& pass, const Stretch& stretch);

// Channels first: one channel of one sample, or of one instance of the kernel's gradient.
template <cpu::Isa>
void run_plane(const Pass& pass, const Tensors& tensors, int64_t index, int64_t channel);

}  // namespace jaxconv::conv
