// The ring of slots in shared memory, through which the producer hands boxes to the consumers.
#pragma once

#include "conv/dense/wgmma/stream.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kSlots = kLayout.slots, kSlotBytes = kLayout.slot_bytes();
inline constexpr int kConsumers = kLayout.consumers;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroup / kWarp;

// Correlating, each lane reads its slot itself. racecheck sees that end only if the lane says so.
inline constexpr int kReleasingLanes = kLayout.gathers() ? 1 : kWarp;

// How a slot holds float32 data; see scaling.cuh.
struct Format {
  int exponent;  // Its products are too large by two to this power.
  int round;     // kScaled, or which of the rounds that its chunk takes in place of that
};
inline constexpr int kScaled = -1;

struct Control {
  cuda::Barrier full[kSlots], empty[kSlots];
  cuda::Barrier weights[kConsumerWarps][kWeightSlots];
  cuda::Barrier turns[kConsumers];  // A phase ends when the consumer before lets this one start.
  Format formats[kSlots];
  // A place in the ring, for each consumer from the other. With one for both, a quick warp could
  // overwrite it before its neighbours have read it.
  int handed_over[kConsumers];
  uint32_t extremes[2][kWarpgroup / kWarp][2];  // of the producer's warps
};
static_assert(sizeof(Control) <= kControlBytes);

__device__ __forceinline__ Control& control() {
  constexpr int kStart = kLayout.shared_bytes() - kControlBytes;
  return *reinterpret_cast<Control*>(cuda::dynamic_shared_memory() + kStart);
}

// So many warps read each slot.
__device__ __forceinline__ void set_up_ring(int readers) {
  if (threadIdx.x < kSlots) {
    control().full[threadIdx.x].initialise(kWarpgroup);
    control().empty[threadIdx.x].initialise(readers * kReleasingLanes);
  }
  if (threadIdx.x < kConsumerWarps * kWeightSlots) control().weights[0][threadIdx.x].initialise(1);
  if (threadIdx.x < kConsumers) control().turns[threadIdx.x].initialise(kWarpgroup);
  cuda::fence_async_proxy();
  __syncthreads();
}

struct Ring {
  unsigned count = 0;  // modulo two laps

  __device__ __forceinline__ int slot() const { return count % kSlots; }
  __device__ __forceinline__ int parity() const { return count / kSlots; }
  __device__ __forceinline__ void advance() { count = (count + 1) % (2 * kSlots); }

  __device__ __forceinline__ char* data() const {
    return cuda::dynamic_shared_memory() + slot() * kSlotBytes;
  }

  // The producer's side.
  __device__ __forceinline__ void await_room() const { control().empty[slot()].wait(!parity()); }

  __device__ __forceinline__ void publish_copies() {
    control().full[slot()].arrive_after_copies(), advance();
  }

  __device__ __forceinline__ void publish(Format format) {
    if (threadIdx.x % kWarpgroup == 0) control().formats[slot()] = format;
    cuda::fence_async_proxy();
    control().full[slot()].arrive(), advance();
  }

  // A consumer's.
  __device__ __forceinline__ Format await_data() const {
    control().full[slot()].wait(parity());
    if (!kIsScaled) return cuda::fence_async_proxy(), Format{0, kScaled};
    const Format own = control().formats[slot()];  // The shuffles tell the compiler that all agree.
    return {__shfl_sync(cuda::kAllLanes, own.exponent, 0),
            __shfl_sync(cuda::kAllLanes, own.round, 0)};
  }

  __device__ __forceinline__ void release() {
    __syncwarp();
    if (threadIdx.x % kWarp < kReleasingLanes) control().empty[slot()].arrive();
    advance();
  }
};

}  // namespace jaxconv::conv::wgmma
