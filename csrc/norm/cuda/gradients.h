#pragma once

#include <array>

#include "device/cuda/partial_sums.h"
#include "norm/problem.h"

namespace jaxconv::norm {

// For the scale, the bias and the input bias: `rows` rows of `memory` each, if it has a gradient.
inline std::array<cuda::PartialSums, 3> partial_sums(const Problem& p, void* memory, int64_t rows) {
  float* unused = static_cast<float*>(memory);
  auto sums_for = [&](const Parameter& gradient) -> cuda::PartialSums {
    if (!gradient) return {};
    return {std::exchange(unused, unused + rows * p.channels), rows, gradient};
  };
  return {sums_for(p.dscale), sums_for(p.dbias), sums_for(p.dinput_bias)};
}

}  // namespace jaxconv::norm
