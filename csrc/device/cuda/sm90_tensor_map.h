// Describes a tensor to Hopper's TMA, which then moves whole boxes of it.
#pragma once

#include <array>

#include "device/dtype.h"

namespace jaxconv::cuda {

inline constexpr int kMapAxes = 5;
inline constexpr int kMaxBoxExtent = 256;

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A box has `size` elements, one from every `scale`. Outside the tensor, it reads as zero.
struct MapAxis {
  int extent, size, scale;
};

// Of a dense tensor, outermost axis first. A box whose rows have 32, 64 or 128 bytes is swizzled in
// shared memory: from bit 4 on, an address is XORed with its bits from 7 on, within a row.
TensorMap map_tensor(const void* data, DType dtype, const std::array<MapAxis, kMapAxes>& axes);

}  // namespace jaxconv::cuda
