// The producer's prologue: on the pieces that it converts, or in place on 16-bit ones.
#pragma once

#include "conv/cuda/prologue.cuh"
#include "conv/dense/wgmma/boxes.cuh"
#include "conv/dense/wgmma/ring.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr bool kHasPrologue = kLayout.has_prologue();

// For this thread's piece of each row of a source box.
struct BoxPrologue : CompiledPrologue<T, kNeighbours, kPieceChannels> {
  __device__ __forceinline__ explicit BoxPrologue(const Launch& launch)
      : CompiledPrologue(launch.neighbours.prologue) {}

  // For the box that has this step of a chunk. Channels that a group lacks get its last.
  __device__ __forceinline__ void move_to(int run, int group, int slice, int step) {
    constexpr int kSamples = kLayout.samples,
                  kSliceSteps = Box<true>::kSteps * (kLayout.gathers() ? 1 : kLayout.job_views);
    const int first = (slice + step / kSliceSteps) * kSlice;
    load<kVectorChannels>(run * kSamples, kGroups * kSourceChannels, [&](int i) {
      return group * kSourceChannels +
             lesser(first + channel_at(own_piece() * kPieceChannels + i, kSlice),
                    kSourceChannels - kVectorChannels);
    });
  }
};

// A chunk whose copies are on their way.
struct Landing {
  uint64_t copied;
  int run, group, slice;

  // No barrier precedes it, since a thread changes only what it has copied.
  template <int kPending>
  __device__ __forceinline__ void activate(const Launch& launch, char* slot) const {
    using Stored = cuda::Packed<T, kPieceChannels>;
    BoxPrologue prologue(launch);
#pragma unroll
    for (int step = 0; step < Chunk::kSourceSteps; ++step) {
      if (step % Box<true>::kSteps == 0) prologue.move_to(run, group, slice, step);
      if (step == 0) cuda::wait_for_copies<kPending>();
      uint4* own = Chunk::in_slot(slot, step);
      const Stored piece =
          cuda::pack<T>(prologue(cuda::load<kPieceChannels>(reinterpret_cast<const T*>(own))));
      const uint4& words = reinterpret_cast<const uint4&>(piece);
      const uint32_t mask = -uint32_t(copied >> step & 1);
      *own = {words.x & mask, words.y & mask, words.z & mask, words.w & mask};
    }
  }
};

template <class Chunks>
__device__ __forceinline__ void copy_and_activate(const Launch& launch, Chunks& chunks) {
  constexpr int kAhead = kLayout.ahead;
  Ring copying, activating;
  Landing queue[kAhead + 1];  // the oldest first
  Chunk chunk;
  int started = 0;
#pragma unroll 1
  for (int done = -kAhead; done < started || started == done + kAhead; ++done) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) queue[i] = queue[i + 1];
    if (started == done + kAhead && chunks.next(chunk)) {
      copying.await_room();
      queue[kAhead] = {chunk.copy_to(copying.data()), chunk.run, chunk.group, chunk.slice};
      copying.advance(), ++started;
    }
    cuda::commit_copies();
    if (done < 0 || done == started) continue;
    queue[0].template activate<kAhead>(launch, activating.data());
    activating.publish({0, kScaled});
  }
}

}  // namespace jaxconv::conv::wgmma
