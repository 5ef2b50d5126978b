// A thread moves one element. The launch costs more than the scattered reads.
#include "conv/dense/cudnn/transpose.h"

#include "device/cuda/device.h"

namespace jaxconv::conv {
namespace {

constexpr int kThreads = 256;

template <class Bits>
__global__ void transpose_elements(Transposition t) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= t.rows * t.columns) return;
  static_cast<Bits*>(t.to)[i] =
      static_cast<const Bits*>(t.from)[i % t.rows * t.columns + i / t.rows];
}

}  // namespace

void transpose_matrix(const Transposition& t, const Context& context) {
  cuda::launch(size_of(t.dtype) == 2 ? transpose_elements<uint16_t> : transpose_elements<uint32_t>,
               {ceil_div(t.rows * t.columns, kThreads), kThreads}, context, t);
}

}  // namespace jaxconv::conv
