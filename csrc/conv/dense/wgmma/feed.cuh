// A consumer's own ring. It brings each item's packed weights, tap by tap, and then the tensors
// that its epilogue reads: the residual, or x and any dskip.
//
// Each warp has 16 channels of the band, and fills and reads its quarter of a slot on its own. The
// ring runs ahead, from one item into the next. Loaded to registers instead, those would
// share the warp's few scoreboards with the epilogue's shuffles, and each of those would await it.
#pragma once

#include "conv/dense/wgmma/patch.cuh"
#include "conv/dense/wgmma/products.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kTargetPixelBytes = kGroups * kTargetChannels * sizeof(T);

class Feed {
  static constexpr int kWarpBytes = kWeightBytes * kWarp / kWarpgroup;
  static constexpr int kWarpChannels = kBand * kWarp / kWarpgroup,
                       kColumnBytes = kWarpChannels * sizeof(T);

 public:
  static constexpr int kTensors = bool(kLayout.stages & Epilogue::kResidual) +
                                  bool(kNeighbours & Neighbours::kGradient) +
                                  bool(kNeighbours & Neighbours::kSkip);
  static constexpr int kSlotColumns = kWarpBytes / kColumnBytes;  // of those, which take turns
  static constexpr int kTensorSlots = kTensors * ceil_div(kLayout.tile_columns(), kSlotColumns);

  __device__ __forceinline__ Feed(const Launch& launch, Turns turns, int warp)
      : launch_(launch), turns_(turns), warp_(warp), item_(turns.first() - turns.step()) {
    cuda::wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < kWeightSlots; ++i) refill();
  }

  __device__ __forceinline__ Matrix await_weights() { return {await(), kGroupColumns}; }

  // Where this lane's two channels lie, for its first column of the next slot of each tensor.
  __device__ __forceinline__ void await_tensors(const char* (&firsts)[2]) {
    const int lane = threadIdx.x % kWarp;
    cuda::wait_for_copies<kWeightSlots - kTensors>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTensors; ++i)
      firsts[i] = await() + own_bytes() + lane % 4 * kColumnBytes + lane / 4 * 2 * sizeof(T);
  }

  // From there to its next columns. Even ones come before odd ones, which spares bank conflicts.
  static constexpr int kColumnPitch = 4 * kColumnBytes;

  // Of the oldest slot, whose products and reads must have ended.
  __device__ __forceinline__ void refill() {
    request_next();
    if (kTensorSlots) cuda::commit_copies();  // One group for each slot, even an empty one.
  }

 private:
  __device__ __forceinline__ void request_next() {
    if (left_ == 0) {
      if (item_ + turns_.step() >= kItems) return;
      const Patch p = turns_.patch(item_ += turns_.step());
      next_ = (band_among_all(p) * kTapCount + kPhases[p.phase].first_tap) * kSlices,
      left_ = kPhases[p.phase].taps * kSlices + kTensorSlots;
    }
    cuda::Barrier& full = control().weights[warp_][written_.slot()];
    char* to = data(written_.slot()) + own_bytes();
    if (kTensorSlots && left_ <= kTensorSlots) {
      unsigned slot = kTensorSlots - left_;
      const bool is_second = take<greater(kTensors, 1)>(slot);
      const Neighbours& n = launch_.neighbours;
      const Tensor& tensor = kNeighbours & Neighbours::kGradient ? (is_second ? n.dskip : n.x)
                                                                 : launch_.epilogue.residual;
      copy_columns(tensor.data, to, slot * kSlotColumns);
      if (threadIdx.x % kWarp == 0) full.arrive();  // only to keep its phases in step
    } else {
      const char* from =
          static_cast<const char*>(launch_.workspace) + int64_t(next_) * kWeightBytes;
      full.arrive_with_copy(to, from + own_bytes(), kWarpBytes);
    }
    written_.advance(), ++next_, --left_;
  }

  __device__ __forceinline__ char* data(int slot) const {
    return cuda::dynamic_shared_memory() + kSlots * kSlotBytes +
           (turns_.consumer * kWeightSlots + slot) * kWeightBytes;
  }

  __device__ __forceinline__ int own_bytes() const { return warp_ % 4 * kWarpBytes; }

  __device__ __forceinline__ const char* await() {
    control().weights[warp_][read_.slot()].wait(read_.parity());
    const char* found = data(read_.slot());
    read_.advance();
    return found;
  }

  __device__ __forceinline__ void copy_columns(const void* tensor, char* to,
                                               int first_column) const {
    constexpr int kPieces = kColumnBytes / 16, kPlaces = kWarp / kPieces;  // of one instruction
    const Patch patch = turns_.patch(item_);
    const int lane = threadIdx.x % kWarp;
    const int channel =
        patch.band * kBand + warp_ % 4 * kWarpChannels + lane % kPieces * (kWarpChannels / kPieces);
    const char* from =
        static_cast<const char*>(tensor) + (patch.group * kTargetChannels + channel) * sizeof(T);
#pragma unroll
    for (int first = 0; first < kSlotColumns; first += kWarp) {
      const int own =
          patch.pixel_of(first_column + first + lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2);
#pragma unroll
      for (int place = 0; place < kWarp; place += kPlaces) {
        const int pixel = __shfl_sync(cuda::kAllLanes, own, place + lane / kPieces);
        cuda::copy_async_or_clear<16, true>(to + (first + place) * kColumnBytes + lane * 16,
                                            from + uint64_t(uint32_t(pixel)) * kTargetPixelBytes,
                                            pixel >= 0 && channel < kTargetChannels);
      }
    }
  }

  const Launch& launch_;
  const Turns turns_;
  const int warp_;
  int item_, next_ = 0, left_ = 0;
  Place<kWeightSlots> read_, written_;
};

}  // namespace jaxconv::conv::wgmma
