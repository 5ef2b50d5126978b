// The unit of work that engine.cc hands to the vector kernels.
#pragma once

#include "device/cpu/isa.h"
#include "norm/engine.h"

namespace jaxconv::norm {

// Rows of a sample's table, each with an entry per channel. With d = x - centre:
// z = d * gain + bias + residual, and dx = dz * gain + d * slope + offset.
enum Coefficient { kCentre, kGain, kBias, kSlope, kOffset, kCoefficients };

enum class Sweep {
  kMoments,   // sums d and d^2
  kOutput,    // writes y
  kProducts,  // sums dz and dz * d, and writes the residual's gradient
  kGradient,  // writes dx, and sums it
};

struct CpuTile {
  int64_t sample;
  int64_t first_position, end_position, first_channel, end_channel;
  const void* table;  // [kCoefficients][channels], in the accumulator's dtype
  void* sums;         // [2][channels], likewise
};

template <cpu::Isa>
void sweep_tile(Sweep sweep, const Problem& problem, const CpuTile& tile);

}  // namespace jaxconv::norm
