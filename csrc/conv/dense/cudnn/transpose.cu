// A thread writes one element. The launch costs more than the scattered reads.
#include "conv/dense/cudnn/transpose.h"

#include "device/cuda/device.h"
#include "device/divisor.h"

namespace jaxconv::conv {
namespace {

constexpr int kThreads = 256;

struct Transposition {
  const void* source;  // at the target's first element
  void* target;
  int elements;
  // The target's axes from the fastest on, each with its pitch in the source.
  Divisor sizes[3];
  int pitches[3];
};

template <class Bits>
__global__ void transpose_elements(Transposition t) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= t.elements) return;
  int rest = index, from = 0;
  for (int i = 0; i < 3; ++i) from += t.sizes[i].take(rest) * t.pitches[i];
  static_cast<Bits*>(t.target)[index] = static_cast<const Bits*>(t.source)[from];
}

}  // namespace

void transpose_kernel(const Geometry& from, const void* source, const Geometry& to, void* target,
                      DType dtype, const Context& context) {
  KernelPitches p = from.pitches();
  if (to.pitches().tap < 0) p.first += (to.taps() - 1) * p.tap, p.tap = -p.tap;
  Transposition t{static_cast<const char*>(source) + p.first * size_of(dtype), target,
                  int(to.kernel_size())};
  for (int i = 0; i < 3; ++i) {
    const char axis = kKernelLayoutNames[int(to.layout)][2 - i];
    t.sizes[i] = int(axis == 'o' ? to.out_channels : axis == 'i' ? to.group_inputs() : to.taps());
    t.pitches[i] = int(axis == 'o' ? p.output : axis == 'i' ? p.input : p.tap);
  }
  cuda::launch(size_of(dtype) == 2 ? transpose_elements<uint16_t> : transpose_elements<uint32_t>,
               {ceil_div(to.kernel_size(), kThreads), kThreads}, context, t);
}

}  // namespace jaxconv::conv
