// The producer's prologue: on the pieces that it converts, or in place on 16-bit ones.
#pragma once

#include "conv/cuda/prologue.cuh"
#include "conv/dense/pipeline.cuh"
#include "conv/dense/wgmma/boxes.cuh"
#include "conv/dense/wgmma/ring.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr bool kHasPrologue = kLayout.has_prologue();

// For this thread's piece of each row of a source box.
struct BoxPrologue : CompiledPrologue<T, kNeighbours, kPieceChannels, kRowThreads> {
  __device__ __forceinline__ explicit BoxPrologue(const Launch& launch)
      : CompiledPrologue(launch.neighbours.prologue) {}

  static constexpr int kSliceSteps =
                           Box<true>::kSteps * (kLayout.gathers() ? 1 : kLayout.job_views),
                       kChunkSlices = Chunk::kSourceSteps / kSliceSteps;

  __device__ __forceinline__ void move_to(int run, int group, int slice) {
    constexpr int kSamples = kLayout.samples;
    constexpr bool kIsFull =
        kSlice == kRowThreads * kPieceChannels && kSourceChannels % kSlice == 0;
    load<kVectorChannels>(run * kSamples, kPixelChannels, [&](int i) {
      const int place = own_piece() * kPieceChannels + i,
                own = slice * kSlice + channel_at(place, kSlice);
      return kIsFull || (place < kSlice && own < kSourceChannels) ? group * kSourceChannels + own
                                                                  : -1;
    });
  }
};

// A chunk whose copies are on their way.
struct Landing {
  static constexpr int kStepPieces = kStepRows * kRowBytes / kPieceBytes;

  uint64_t copied;
  int run, group, slice;

  // The prologue must be at its first slice.
  template <int kPending>
  __device__ __forceinline__ void activate(BoxPrologue& prologue, char* slot) const {
    using Stored = cuda::Packed<T, kPieceChannels>;
    constexpr int kSteps = BoxPrologue::kSliceSteps, kAtOnce = kPrologueProgram.size ? 2 : 4;
    uint4* own = Chunk::in_slot(slot, 0);
    uint64_t left = copied;
#pragma unroll 1
    for (int index = 0; index < BoxPrologue::kChunkSlices; ++index) {
      if (index) prologue.move_to(run, group, slice + index);
      cuda::wait_for_copies<kPending>();
      uint4 coming[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) coming[i] = own[lesser(i, kSteps - 1) * kStepPieces];
#pragma unroll 1
      for (int step = 0; step < kSteps; step += kAtOnce) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const Piece x = cuda::unpack(reinterpret_cast<const Stored&>(coming[i]));
          if (step + i + kAtOnce < kSteps) coming[i] = own[(step + i + kAtOnce) * kStepPieces];
          const Stored piece = cuda::pack<T>(prologue(x));
          cuda::store_shared_if(left >> (step + i) & 1 && step + i < kSteps,
                                own + (step + i) * kStepPieces,
                                reinterpret_cast<const uint4&>(piece));
        }
      }
      own += kSteps * kStepPieces, left >>= kSteps;
    }
  }
};

template <class Chunks>
__device__ __forceinline__ void copy_and_activate(const Launch& launch, Chunks& chunks) {
  constexpr int kAhead = kLayout.ahead;
  Ring copying, activating;
  Landing queue[kAhead + 1];  // the oldest first
  Chunk chunk;
  BoxPrologue prologue(launch);
  int started = 0;
  auto start = [&](int round) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) queue[i] = queue[i + 1];
    const bool starts = started == round && chunks.next(chunk);
    if (starts) queue[kAhead] = {0, chunk.run, chunk.group, chunk.slice};
    // Behind the copies, this would wait for them.
    if (round >= kAhead) prologue.move_to(queue[0].run, queue[0].group, queue[0].slice);
    if (!starts) return;
    copying.await_room();
    queue[kAhead].copied = chunk.copy_to(copying.data());
    copying.advance(), ++started;
  };
  auto work = [&](int round) {
    if (round == started) return;
    queue[0].template activate<kAhead>(prologue, activating.data());
    activating.publish({0, kScaled});
  };
  auto goes_on = [&](int round) { return round < started || started == round + kAhead; };
  copy_ahead<kAhead>(goes_on, start, work);
}

}  // namespace jaxconv::conv::wgmma
