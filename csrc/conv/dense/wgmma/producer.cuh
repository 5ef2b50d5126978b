// The warpgroup that fills the ring. 16-bit operands are copied, and the others are converted.
//
// `Chunks` lists a block's chunks: `next(chunk)` describes one, or returns false after the last.
#pragma once

#include "conv/dense/wgmma/converter.cuh"
#include "conv/dense/wgmma/quantiser.cuh"

namespace jaxconv::conv::wgmma {

template <class Chunks>
__device__ __forceinline__ void produce(const Launch& launch) {
  Chunks chunks(launch);
  Ring ring;
  Chunk chunk;
  if constexpr (kConverts) {
    chunks.next(chunk);
    std::conditional_t<kIsFp8, Quantiser, Converter> converter(launch, chunk);
    for (bool has_next = true; has_next;) {
      Chunk next = chunk;
      has_next = chunks.next(next);
      converter.stage(chunk, next, ring);
      chunk = next;
    }
  } else if constexpr (kHasPrologue) {
    copy_and_activate(launch, chunks);
  } else {
    while (chunks.next(chunk)) ring.await_room(), chunk.copy_to(ring.data()), ring.publish_copies();
  }
  cuda::commit_copies(), cuda::wait_for_copies<0>();
}

// The body of a kernel. So many warps read each slot.
template <class Consumer, class Chunks>
__device__ __forceinline__ void take_roles(const Launch& launch, int readers) {
  // The consumers take registers from the producer, which needs most to convert float32, or for a
  // prologue.
  constexpr int kShare = kConsumers == 2 ? 168 : 128;
  constexpr bool kIsLight = !kHasPrologue && (!kIsScaled || kLayout.gathers());
  constexpr int kOfTwo = kLayout.carries ? 40 : kIsLight ? 24 : 16;
  constexpr int kMore = kConsumers == 2 ? kOfTwo : kLayout.producer_copies() ? 24 : 8;
  set_up_ring(readers);
  if (const int warp = cuda::warp_index(); warp < kConsumerWarps) {
    cuda::set_registers<kShare, kShare + kMore>();
    Consumer(launch, warp).run();
  } else {
    cuda::set_registers<kShare, kShare - kConsumers * kMore>();
    produce<Chunks>(launch);
  }
}

}  // namespace jaxconv::conv::wgmma
