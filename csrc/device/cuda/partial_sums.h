// The last step of every parameter gradient: adding up what blocks summed, in a fixed order.
#pragma once

#include <vector>

#include "device/context.h"
#include "device/stages.h"

namespace jaxconv::cuda {

struct PartialSums {
  float* data = nullptr;  // [rows][gradient.size]; each instance has an equal run of the rows
  int64_t rows = 0;
  Parameter gradient;  // may be absent
};

// The bytes that a convolution may spend on partial sums: under a tenth of its input, unless tiny.
inline int64_t partial_sum_budget(int64_t input_bytes) {
  return greater(input_bytes / 11, 1 << 20);
}

inline constexpr int kMaxPartialSums = 3 + 2 * kMaxCoefficients;

// Writes up to kMaxPartialSums gradients with one launch.
void finish_sums(const std::vector<PartialSums>& sums, const Context& context);

// The same for rows of PartialMoments. The first row of an instance must count some values.
void finish_moments(const void* data, int64_t rows, const Parameter& moments,
                    const Context& context);

}  // namespace jaxconv::cuda
