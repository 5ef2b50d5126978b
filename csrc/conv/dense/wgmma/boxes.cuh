// A *chunk*: the boxes of one slot, as the producer's threads see them in global memory.
//
// Eight threads share a row, with a piece each, so a warpgroup moves 16 rows in a step. Each of the
// eight works out the pixels of every eighth step, and shuffles pass those on.
#pragma once

#include "conv/dense/wgmma/stream.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr int kRowThreads = kWarpgroup / kStepRows;

__device__ __forceinline__ int own_piece() { return threadIdx.x % kRowThreads; }
__device__ __forceinline__ int own_row() { return threadIdx.x % kWarpgroup / kRowThreads; }

// Where a step's row lies, for the one of its threads that is its `owner`.
struct Row {
  const char *first, *first_of_head;  // of the box's channels
  int pixel, owner;
  int pixel_bytes, width;
  int channels;  // that the tensor has of the box's

  // Every thread of the warp must ask.
  __device__ __forceinline__ const char* address(int channel, bool& is_inside) const {
    const int shared = __shfl_sync(cuda::kAllLanes, pixel, owner, kRowThreads);
    is_inside = shared >= 0;
    const char* own = cuda::opaque((kJoinsPixels && shared & kInHead ? first_of_head : first) +
                                   channel * sizeof(T));
    return own + uint64_t(uint32_t(kJoinsPixels ? shared & (kInHead - 1) : shared)) * pixel_bytes;
  }
};

template <bool kIsSource>
class Box {
  static constexpr int kRows = kIsSource ? kLayout.source_rows() : kLayout.tile_columns();
  static constexpr int kChannels = kIsSource ? kSourceChannels : kTargetChannels;
  static constexpr int kWidth = kIsSource ? kSlice : kBand;
  static constexpr int kPixelBytes = kGroups * kChannels * sizeof(T);

 public:
  static constexpr int kSteps = ceil_div(kRows, kStepRows);

  // Of the group's `index`th slice or band. Unless it `exists`, it is all zeros.
  __device__ __forceinline__ void place(const Launch& launch, int run, int tile, int group,
                                        int index, const int (&origin)[kAxes], bool exists = true) {
    constexpr int kTilePitch = kLayout.tile_pitch();
    const size_t offset = (group * kChannels + index * kWidth) * sizeof(T);
    first_ = static_cast<const char*>(kIsSource ? launch.source : launch.target) + offset;
    first_of_head_ = static_cast<const char*>(launch.head) + offset;
    if constexpr (kIsSource && kHeadChannels) {
      const bool is_head = index * kWidth < kHeadChannels;
      first_ = is_head ? first_of_head_ : first_ - kHeadChannels * sizeof(T);
      pixel_bytes_ = (is_head ? kHeadChannels : kChannels - kHeadChannels) * sizeof(T);
    }
    channels_ = lesser(kChannels - index * kWidth, kWidth);
#pragma unroll
    for (int i = 0; i < kOwnPixels; ++i) {
      const int row = (i * kRowThreads + own_piece()) * kStepRows + own_row();
      const int position = tile * kTilePitch + (kIsSource ? row : position_of_column(row));
      pixels_[i] =
          exists && channels_ > 0 && row < kRows ? pixel_at<kIsSource>(run, position, origin) : -1;
      if constexpr (kIsSource && kJoinsPixels) pixels_[i] = pixel_in_part(pixels_[i]);
    }
  }

  __device__ __forceinline__ Row row(int step) const {
    return {first_,
            first_of_head_,
            pixels_[step / kRowThreads],
            step % kRowThreads,
            kIsSource && kHeadChannels ? pixel_bytes_ : kPixelBytes,
            kWidth,
            kChannels % kWidth ? channels_ : kWidth};
  }

 private:
  static constexpr int kOwnPixels = ceil_div(kSteps, kRowThreads);

  const char *first_, *first_of_head_;
  int channels_;     // that the tensor has of it
  int pixel_bytes_;  // of the part of a join that has those
  int pixels_[kOwnPixels];
};

// Its steps are numbered through all its boxes, as they lie in the slot.
struct Chunk {
  static constexpr int kSources = kLayout.source_boxes(), kTargets = kLayout.target_boxes();
  static constexpr int kSourceSteps = kSources * Box<true>::kSteps;
  static constexpr int kSteps = kSourceSteps + kTargets * Box<false>::kSteps;

  Box<true> sources[kSources];
  Box<false> targets[greater(kTargets, 1)];
  bool starts_sums;
  int run, group, slice;  // of its first source box
  int band;               // of the packed weights that it meets, if any

  __device__ __forceinline__ Row row(int step) const {
    constexpr int kOfSource = Box<true>::kSteps, kOfTarget = Box<false>::kSteps;
    if (step < kSourceSteps) return sources[step / kOfSource].row(step % kOfSource);
    return targets[(step - kSourceSteps) / kOfTarget].row((step - kSourceSteps) % kOfTarget);
  }

  static __device__ __forceinline__ uint4* in_slot(char* slot, int step) {
    return reinterpret_cast<uint4*>(slot + swizzled(own_row(), own_piece()) +
                                    step * kStepRows * kRowBytes);
  }

  // Starts to copy 16-bit data. It returns a bit for each step of the source that is not zeros.
  __device__ __forceinline__ uint64_t copy_to(char* slot) const {
    uint64_t copied = 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      bool is_inside;
      const Row own = row(step);
      const int channel = own_piece() * kPieceChannels;
      const char* from = own.address(channel, is_inside);
      is_inside = is_inside && channel < own.channels;
      cuda::copy_async_or_clear<16, true>(in_slot(slot, step), from, is_inside);
      if (step < kSourceSteps && is_inside) copied |= 1ull << step;
    }
    return copied;
  }
};

}  // namespace jaxconv::conv::wgmma
