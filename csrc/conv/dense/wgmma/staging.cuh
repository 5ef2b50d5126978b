// Where chunks land that must be converted. Each thread reads back what it has copied.
//
// Loads to registers could not run far enough ahead: ptxas moves them down to their uses.
#pragma once

#include "conv/dense/wgmma/prologue.cuh"

namespace jaxconv::conv::wgmma {

// Copies run some batches of steps ahead, from one chunk into the next. A batch has steps of the
// source or of the target, and never of both.
class Staging {
  static constexpr int kSourceSteps = Chunk::kSourceSteps,
                       kTargetSteps = Chunk::kSteps - kSourceSteps;
  static constexpr int kBatchSteps = kStagedVectors / kPieceVectors,
                       kSourceBatches = ceil_div(kSourceSteps, kBatchSteps),
                       kBatches = kSourceBatches + ceil_div(kTargetSteps, kBatchSteps);
  static constexpr int kStart = kLayout.staging_start();
  static constexpr int kAhead = lesser(kBatches, kLayout.staged_batches);

 public:
  __device__ __forceinline__ explicit Staging(const Launch& launch) : prologue_(launch) {}

  // Drops what is on its way.
  __device__ __forceinline__ void start(const Chunk& chunk) {
    cuda::wait_for_copies<0>();
    move_prologue(chunk);
#pragma unroll
    for (int batch = 0; batch < kAhead; ++batch) fetch(chunk, batch);
  }

  // Writes `convert(piece, step, is_target)` for a chunk that has been started, and starts
  // `following`. The source's pieces have been through any prologue.
  template <bool kIsUnrolled, class Convert>
  __device__ __forceinline__ void convert(const Chunk& chunk, const Chunk& following, char* slot,
                                          Convert&& convert) {
    convert_side<kIsUnrolled, false>(chunk, following, slot, convert);
    // Its loads wait for the copies before them, so they start early, and only if they must.
    if (BoxPrologue::kChunkSlices > 1 || following.run != chunk.run ||
        following.group != chunk.group || following.slice != chunk.slice)
      move_prologue(following);
    convert_side<kIsUnrolled, true>(chunk, following, slot, convert);
  }

  // Straight from global memory.
  __device__ __forceinline__ Piece sample(const Chunk& chunk, int step) {
    Stored piece;
    uint32_t copied = 0;
    for_vectors(chunk.row(step), [&](int i, const char* from, bool exists) {
      reinterpret_cast<float4*>(&piece)[i] = cuda::load_or_zero<float4>(from, exists);
      copied |= exists << i;
    });
    if (!kHasPrologue || step >= kSourceSteps) return cuda::unpack(piece);
    move_prologue(chunk);
    return activated(cuda::unpack(piece), copied);
  }

 private:
  using Stored = cuda::Packed<T, kPieceChannels>;

  template <bool kIsUnrolled, bool kIsTarget, class Convert>
  __device__ __forceinline__ void convert_side(const Chunk& chunk, const Chunk& following,
                                               char* slot, Convert&& convert) {
    constexpr int kSteps = kIsTarget ? kTargetSteps : kSourceSteps,
                  kOwn = ceil_div(kSteps, kBatchSteps);
    constexpr int kSliceSteps = BoxPrologue::kSliceSteps;
    constexpr bool kActivates = kHasPrologue && !kIsTarget,
                   kHasSlices = BoxPrologue::kChunkSlices > 1;
#pragma unroll(kIsUnrolled ? kBatches : 1)
    for (int batch = 0; batch < kOwn; ++batch) {
      const uint32_t copied = copied_;
      Stored pieces[kBatchSteps];
      cuda::wait_for_copies<kAhead - 1>();
#pragma unroll
      for (int i = 0; i < kStagedVectors; ++i) reinterpret_cast<float4*>(pieces)[i] = *vector(i);
      branch_to<0, kOwn>(batch, [&](int own) {
        const int ahead = kIsTarget * kSourceBatches + own + kAhead;
        fetch(ahead < kBatches ? chunk : following, ahead % kBatches);
      });
#pragma unroll
      for (int i = 0; i < kBatchSteps; ++i) {
        const int step = batch * kBatchSteps + i;
        if (kSteps % kBatchSteps && i == kSteps % kBatchSteps && step == kSteps) break;
        Piece piece = cuda::unpack(pieces[i]);
        if (kActivates && kHasSlices && step && step % kSliceSteps == 0)
          move_prologue(chunk, step / kSliceSteps);
        if (kActivates) piece = activated(piece, copied >> i * kPieceVectors);
        *Chunk::in_slot(slot, kIsTarget * kSourceSteps + step) = convert(piece, step, kIsTarget);
      }
    }
  }

  __device__ __forceinline__ void move_prologue(const Chunk& chunk, int slice = 0) {
    if (kHasPrologue) prologue_.move_to(chunk.run, chunk.group, chunk.slice + slice);
  }

  // A bit says for each vector whether it was `copied`. The others stay zeros.
  __device__ __forceinline__ Piece activated(Piece x, uint32_t copied) const {
    const Piece h = cuda::unpack(cuda::pack<T>(prologue_(x)));
#pragma unroll
    for (int i = 0; i < kPieceChannels; ++i) {
      if (copied & 1 << (kSourceChannels % kSlice ? i / kVectorChannels : 0)) x[i] = h[i];
    }
    return x;
  }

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

  __device__ __forceinline__ float4* vector(int index) const {
    float4* own = reinterpret_cast<float4*>(cuda::dynamic_shared_memory() + kStart + offset_) +
                  threadIdx.x % kWarpgroup;
    return own + index * kWarpgroup;
  }

  // In place of the oldest batch.
  __device__ __forceinline__ void fetch(const Chunk& chunk, int batch) {
    const bool is_source = batch < kSourceBatches;
    const int first =
        is_source ? batch * kBatchSteps : kSourceSteps + (batch - kSourceBatches) * kBatchSteps;
    copied_ = kAhead > 1 ? copied_ >> kStagedVectors : 0;
#pragma unroll
    for (int i = 0; i < kBatchSteps; ++i) {
      if (first + i >= (is_source ? kSourceSteps : Chunk::kSteps)) break;
      for_vectors(chunk.row(first + i), [&](int index, const char* from, bool exists) {
        const int own = i * kPieceVectors + index;
        cuda::copy_async_or_clear<16, true>(vector(own), from, exists);
        const bool is_read = kHasPrologue && is_source && (index == 0 || kSourceChannels % kSlice);
        if (is_read && exists) copied_ |= 1u << ((kAhead - 1) * kStagedVectors + own);
      });
    }
    cuda::commit_copies();
    offset_ = offset_ == (kAhead - 1) * kStagedBytes ? 0 : offset_ + kStagedBytes;
  }

  BoxPrologue prologue_;
  int offset_ = 0;       // of the oldest batch
  uint32_t copied_ = 0;  // a bit for each vector on its way, the oldest first
};

}  // namespace jaxconv::conv::wgmma
