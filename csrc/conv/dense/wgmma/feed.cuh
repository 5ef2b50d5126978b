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
      : launch_(launch),
        turns_(turns),
        warp_(warp),
        item_(turns.first() - turns.step()),
        first_(cuda::dynamic_shared_memory() + kSlots * kSlotBytes +
               turns.consumer * kWeightSlots * kWeightBytes),
        weights_(first_, kGroupColumns) {
    cuda::wait_for_previous_kernel();
#pragma unroll 1
    for (int held = kWeightSlots; held; --held) refill(held);
  }

  __device__ __forceinline__ Matrix await_weights() { return weights_ + await() * kWeightBytes; }

  // Where this lane's two channels lie, for its first column of the next slot of each tensor.
  __device__ __forceinline__ void await_tensors(const char* (&firsts)[2]) {
    const int lane = threadIdx.x % kWarp;
    cuda::wait_for_copies<kWeightSlots - kTensors>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTensors; ++i)
      firsts[i] = own_data(await()) + lane % 4 * kColumnBytes + lane / 4 * 2 * sizeof(T);
  }

  // From there to its next columns. Even ones come before odd ones, which spares bank conflicts.
  static constexpr int kColumnPitch = 4 * kColumnBytes;

  // The oldest of the `held` slots that have been awaited. Its products and reads must have ended.
  __device__ __forceinline__ void refill(int held) {
    if (left_ == 0 && item_ + turns_.step() < kItems) {
      const Patch p = turns_.patch(item_ += turns_.step());
      const int first = (band_among_all(p) * kTapCount + kPhases[p.phase].first_tap) * kSlices +
                        p.first_weights();
      next_ =
          static_cast<const char*>(launch_.workspace) + int64_t(first) * kWeightBytes + own_bytes();
      left_ = p.first_weights(1) - p.first_weights() + kTensorSlots;
    }
    if (left_ > kTensorSlots) return --left_, refill_with_weights(held);
    if (!kTensorSlots) return;
    if (left_) request_tensor(slot_before(held), kTensorSlots - left_--);
    cuda::commit_copies();
  }

  // So many refills in a row, at most `wanted`, may now be `refill_with_weights`.
  __device__ __forceinline__ int reserve_weights(int wanted) {
    const int granted = min(wanted, max(left_ - kTensorSlots, 0));
    return left_ -= granted, granted;
  }

  // It has no branch.
  __device__ __forceinline__ void refill_with_weights(int held) {
    const unsigned slot = slot_before(held);
    control().weights[warp_][slot].arrive_with_copy(own_data(slot), next_, kWarpBytes);
    next_ += kWeightBytes;
    if (kTensorSlots) cuda::commit_copies();  // One group for each slot, even an empty one.
  }

 private:
  __device__ __forceinline__ unsigned slot_before(int held) const {
    return (awaited_ - held) % kWeightSlots;
  }
  __device__ __forceinline__ int own_bytes() const { return unsigned(warp_) % 4 * kWarpBytes; }
  __device__ __forceinline__ char* own_data(unsigned slot) const {
    return first_ + own_bytes() + slot * kWeightBytes;
  }

  __device__ __forceinline__ unsigned await() {
    const unsigned slot = slot_before(0);
    control().weights[warp_][slot].wait(awaited_++ / kWeightSlots % 2);
    return slot;
  }

  // Of one of the group's channels, in the first pixel.
  __device__ __forceinline__ const char* address(int tensor, const Patch& patch,
                                                 int channel) const {
    const Neighbours& n = launch_.neighbours;
    const Tensor& own =
        kNeighbours & Neighbours::kGradient ? (tensor ? n.dskip : n.x) : launch_.epilogue.residual;
    return static_cast<const char*>(own.data) +
           (patch.group * kTargetChannels + channel) * sizeof(T);
  }

  __device__ __forceinline__ void request_tensor(unsigned slot, unsigned index) const {
    const int tensor = take(index, greater(kTensors, 1));
    copy_columns(tensor, own_data(slot), index * kSlotColumns);
    // Only to keep its phases in step.
    if (threadIdx.x % kWarp == 0) control().weights[warp_][slot].arrive();
  }

  __device__ __forceinline__ void copy_columns(int tensor, char* to, int first_column) const {
    constexpr int kPieces = kColumnBytes / 16, kPlaces = kWarp / kPieces;  // of one instruction
    const Patch patch = turns_.patch(item_);
    const int lane = threadIdx.x % kWarp;
    const int channel =
        patch.band * kBand + warp_ % 4 * kWarpChannels + lane % kPieces * (kWarpChannels / kPieces);
    const char* from = address(tensor, patch, channel);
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
  int item_, left_ = 0;  // that is being requested, and its slots that are yet to be
  char* const first_;
  const Matrix weights_;
  const char* next_ = nullptr;
  unsigned awaited_ = 0;
};

}  // namespace jaxconv::conv::wgmma
