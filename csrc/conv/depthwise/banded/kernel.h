#pragma once

#include "conv/engine.h"

namespace jaxconv::conv::banded {

inline constexpr int kSide = 32;  // of a tile, and the most taps along an axis
inline constexpr int kSlab = 8;   // channels of a block

// A 2-D correlation with no stride. As in depthwise/operands.h, it gathers or correlates.
struct Launch {
  DType dtype;
  bool gathers, flipped;  // Taps are flipped if the source is the output's gradient.
  int channels;
  int source_extent[2], extent[2], taps[2];
  int lead[2];  // how far a position's first source lies before it
  int tiles[2], samples_per_instance, parts;
  const void *source, *partner;
  void *kernel, *result;
  float* partial_sums;  // [instances * parts][taps][channels]; null with one part
};

void run(const Launch& launch, int64_t instances, const Context& context);

}  // namespace jaxconv::conv::banded
