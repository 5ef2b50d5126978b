// What the GPU's engines share of a pass's work for its neighbours.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

struct Apart;

// Adds up rows of `partial_floats` for each channel. Each instance has an equal run of them.
void finish_neighbours(const Neighbours&, void* partial, int64_t rows, const Context&);

void run_apart_on_cuda(const Apart&, const Context&);

}  // namespace jaxconv::conv
