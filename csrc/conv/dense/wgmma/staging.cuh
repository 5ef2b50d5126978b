// Where chunks land that must be converted. Each thread reads back what it has copied.
//
// Loads to registers could not run far enough ahead: ptxas moves them down to their uses.
#pragma once

#include "conv/dense/wgmma/prologue.cuh"

namespace jaxconv::conv::wgmma {

// Copies run some batches of steps ahead, from one chunk into the next.
class Staging {
  static constexpr int kSteps = Chunk::kSteps, kBatchSteps = kStagedVectors / kPieceVectors,
                       kBatches = ceil_div(kSteps, kBatchSteps);
  static constexpr int kStart = kLayout.staging_start();
  static constexpr int kAhead = lesser(kBatches, kLayout.staged_batches);

 public:
  __device__ __forceinline__ explicit Staging(const Launch& launch) : launch_(launch) {}

  // Drops what is on its way.
  __device__ __forceinline__ void start(const Chunk& chunk) {
    cuda::wait_for_copies<0>();
#pragma unroll
    for (int batch = 0; batch < kAhead; ++batch) fetch(chunk, batch);
  }

  // Writes `convert(piece, step)` for a chunk that has been started, and starts `following`. Unless
  // it is unrolled, that must be the same chunk.
  template <bool kIsUnrolled, class Convert>
  __device__ __forceinline__ void convert(const Chunk& chunk, const Chunk& following, char* slot,
                                          Convert&& convert) {
    BoxPrologue prologue(launch_);
#pragma unroll(kIsUnrolled ? kBatches : 1)
    for (int batch = 0; batch < kBatches; ++batch) {
      const int first = batch * kBatchSteps, ahead = batch + kAhead;
      Stored pieces[kBatchSteps];
      cuda::wait_for_copies<kAhead - 1>();
#pragma unroll
      for (int i = 0; i < kStagedVectors; ++i) {
        if (first + i / kPieceVectors < kSteps) reinterpret_cast<float4*>(pieces)[i] = *vector(i);
      }
      fetch(kIsUnrolled && ahead >= kBatches ? following : chunk,
            ahead < kBatches ? ahead : ahead - kBatches);
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int step = first + i;
        const bool moves = !kIsUnrolled || step % Box<true>::kSteps == 0;
        if (step < kSteps)
          *Chunk::in_slot(slot, step) =
              convert(activated(pieces[i], chunk, step, prologue, moves), step);
      }
    }
  }

  // Straight from global memory.
  __device__ __forceinline__ Piece sample(const Chunk& chunk, int step) const {
    Stored piece;
    for_vectors(chunk.row(step), [&](int i, const char* from, bool exists) {
      reinterpret_cast<float4*>(&piece)[i] = cuda::load_or_zero<float4>(from, exists);
    });
    BoxPrologue prologue(launch_);
    return activated(piece, chunk, step, prologue, true);
  }

 private:
  using Stored = cuda::Packed<T, kPieceChannels>;

  // In the order of `channel_at`.
  template <class Body>
  static __device__ __forceinline__ void for_vectors(const Row& row, Body&& body) {
    const int channel = own_piece() * kVectorChannels, part = row.width / kPieceVectors;
    bool is_inside;
    const char* from = row.address(channel, is_inside);
#pragma unroll
    for (int i = 0; i < kPieceVectors; ++i)
      body(i, from + i * part * sizeof(T),
           is_inside && channel < lesser(part, row.channels - i * part));
  }

  // If the prologue `moves`, it has been at another box.
  static __device__ __forceinline__ Piece activated(const Stored& stored, const Chunk& chunk,
                                                    int step, BoxPrologue& prologue, bool moves) {
    Piece piece = cuda::unpack(stored);
    if (!kHasPrologue || step >= Chunk::kSourceSteps) return piece;
    if (moves) prologue.move_to(chunk.run, chunk.group, chunk.slice, step);
    piece = cuda::unpack(cuda::pack<T>(prologue(piece)));
    for_vectors(chunk.row(step), [&](int i, const char*, bool exists) {
#pragma unroll
      for (int j = i * kVectorChannels; j < (i + 1) * kVectorChannels; ++j)
        piece[j] = exists ? piece[j] : 0;
    });
    return piece;
  }

  __device__ __forceinline__ float4* vector(int index) const {
    float4* own = reinterpret_cast<float4*>(cuda::dynamic_shared_memory() + kStart + offset_) +
                  threadIdx.x % kWarpgroup;
    return own + index * kWarpgroup;
  }

  // In place of the oldest batch.
  __device__ __forceinline__ void fetch(const Chunk& chunk, int batch) {
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      if (batch * kBatchSteps + i >= kSteps) break;
      for_vectors(
          chunk.row(batch * kBatchSteps + i), [&](int index, const char* from, bool exists) {
            cuda::copy_async_or_clear<16, true>(vector(i * kPieceVectors + index), from, exists);
          });
    }
    cuda::commit_copies();
    offset_ = offset_ == (kAhead - 1) * kStagedBytes ? 0 : offset_ + kStagedBytes;
  }

  const Launch& launch_;
  int offset_ = 0;  // of the oldest batch
};

}  // namespace jaxconv::conv::wgmma
