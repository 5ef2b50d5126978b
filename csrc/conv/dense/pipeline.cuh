// Keeps a thread's copies into shared memory some rounds ahead of its work on them.
#pragma once

#include "device/cuda/ptx.cuh"

namespace jaxconv::conv {

// While `goes_on(round)`, it calls `start(round + kAhead)` and, from round 0 on, `work(round)`.
// Each start is one group of copies, even if it makes none. So in `work`, its own have landed
// behind `wait_for_copies<kAhead>`, and the thread may change those before any barrier.
template <int kAhead, class GoesOn, class Start, class Work>
__device__ __forceinline__ void copy_ahead(GoesOn&& goes_on, Start&& start, Work&& work) {
#pragma unroll 1
  for (int round = -kAhead; goes_on(round); ++round) {
    start(round + kAhead);
    cuda::commit_copies();
    if (round >= 0) work(round);
  }
}

}  // namespace jaxconv::conv
