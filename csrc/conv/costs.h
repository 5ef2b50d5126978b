// The one cost model, in microseconds of an H100. Engines estimate their own passes.
#pragma once

#include "conv/engine.h"

namespace jaxconv::conv {

inline constexpr double kCyclesPerMicrosecond = 1755;
inline constexpr double kBytesPerMicrosecond = 2.9e6, kProductsPerMicrosecond = 4e8;  // in 16 bits
inline constexpr double kLaunchMicroseconds = 3;

// Of a kernel that does nothing else.
inline double cost_of_moving(double bytes) {
  return kLaunchMicroseconds + bytes / kBytesPerMicrosecond;
}

// Those of the result's size, besides it.
int epilogue_tensors(const Pass& pass);
double epilogue_bytes(const Pass& pass);

// Of a pass's tensors, with its epilogue's.
double bytes_of(const Pass& pass);
double products_of(const Pass& pass);

// No engine is faster.
double least_cost(const Pass& pass);

// For each element, of the pass's prologue, in either direction.
double prologue_instructions(const Pass& pass);
// And of what its neighbours add to its epilogue.
double neighbours_instructions(const Pass& pass);

// Of a kernel of its own for the pass's epilogue.
double cost_of_epilogue(const Pass& pass);

// On an engine that takes the pass, with that kernel if it needs one.
double cost_on(const Engine& engine, const Pass& pass);

}  // namespace jaxconv::conv
