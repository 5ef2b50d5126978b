// The last steps of some channels of one position of the target.
//
// Their `place` has `read(tensor, which)` and `write(data, values)` for tensors of the target's
// shape, and says whether it `exists()`.
#pragma once

#include "conv/cuda/prologue.cuh"
#include "conv/dense/operands.h"

namespace jaxconv::conv {

// Of those that a pass has, in the order in which it reads them.
enum class Read { kResidual, kInput = 0, kSkip };

// From behind the bias. It returns y, which is yet to be rounded.
template <class T, int kStages, class Place, int kSize, class CoefficientsOf>
__device__ __forceinline__ cuda::Floats<kSize> activate(const Epilogue& epilogue,
                                                        const Place& place, cuda::Floats<kSize> z,
                                                        CoefficientsOf&& coefficients_of) {
  const cuda::CompiledActivator<T> activator(epilogue);
  if (kStages & Epilogue::kResidual) z += place.read(epilogue.residual, Read::kResidual);
  if (kStages & Epilogue::kPreactivation) place.write(epilogue.preactivation.data, z);
#pragma unroll
  for (int i = 0; i < kSize; ++i) z[i] = activator.value(z[i], coefficients_of(i));
  return z;
}

// Back through the prologue of x.
template <int kNeighbours, class Place, class Prologue, int kSize>
__device__ __forceinline__ void finish_gradient(const Operands& operands, const Place& place,
                                                Prologue& prologue, const cuda::Floats<kSize>& dh) {
  const Neighbours& n = operands.neighbours;
  const cuda::Floats<kSize> x = place.read(n.x, Read::kInput);
  if (kNeighbours & Neighbours::kActivated) place.write(n.activated.data, prologue(x));
  cuda::Floats<kSize> dx = prologue.gradient(x, dh, place.exists());
  if (kNeighbours & Neighbours::kSkip) dx += place.read(n.dskip, Read::kSkip);
  place.write(operands.target, dx);
}

}  // namespace jaxconv::conv
