// A consumer's lane in the epilogue: two neighbouring channels of a quarter of a patch's columns.
//
// So its parameters take few registers, and a warp writes whole sectors. Each lane works out the
// pixels of every 32nd column, and shuffles pass those on.
#pragma once

#include "conv/dense/wgmma/feed.cuh"

namespace jaxconv::conv::wgmma {

using Pair = cuda::Floats<2>;

class Lane {
 public:
  static constexpr int kColumns = kLayout.tile_columns() / 4, kChannels = kGroups * kTargetChannels;

  __device__ __forceinline__ explicit Lane(const Patch& patch) : patch_(patch) {
    constexpr int kSamples = kLayout.samples;
    const int own = patch.band * kBand + threadIdx.x % kWarpgroup / 4 * 2;
    channel = patch.group * kTargetChannels + lesser(own, kTargetChannels - 2);
    sample = patch.run * kSamples;
    has_channels_ = kTargetChannels % (kBands * kBand) == 0 || own < kTargetChannels;
  }

  // Calls `body(index, pixel, sums, fed)`, where `fed` has the values of the feed's tensors.
  template <class Body>
  __device__ __forceinline__ void for_columns(const Sums& sums, Feed& feed, Body&& body) const {
    constexpr int kOfSlot = Feed::kSlotColumns / 4, kOfWarp = kWarp / 4;
    const int lane = threadIdx.x % kWarp;
    int pixels = 0;
    const char* firsts[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int column = i / 2 * kGroupColumns + i % 2;  // of lane 0
      if (i % kOfWarp == 0) pixels = patch_.pixel_of(column + lane);
      if (Feed::kTensors && i % kOfSlot == 0) feed.await_tensors(firsts);
      Pair fed[2] = {};
#pragma unroll
      for (int t = 0; t < Feed::kTensors; ++t)
        fed[t] =
            cuda::load<2>(reinterpret_cast<const T*>(firsts[t] + i % kOfSlot * Feed::kColumnPitch));
      const float4& s = sums[i / 2];
      body(i, __shfl_sync(cuda::kAllLanes, pixels, column % kWarp + lane % 4 * 2),
           i % 2 ? Pair{s.y, s.w} : Pair{s.x, s.z}, fed);
      if (!Feed::kTensors || ((i + 1) % kOfSlot && i + 1 < kColumns)) continue;
      __syncwarp();
#pragma unroll
      for (int t = 0; t < Feed::kTensors; ++t) feed.refill();
    }
  }

  __device__ __forceinline__ void store(void* tensor, int pixel, const Pair& values) const {
    const auto packed = cuda::pack<T>(values);
    cuda::store_row<kTargetPixelBytes>(static_cast<char*>(tensor) + channel * sizeof(T),
                                       has_channels_ ? pixel : -1,
                                       reinterpret_cast<const cuda::Word<sizeof(packed)>&>(packed));
  }

  // Over the four lanes that share its channels.
  static __device__ __forceinline__ float total(float own) {
    own += __shfl_xor_sync(cuda::kAllLanes, own, 1);
    return own + __shfl_xor_sync(cuda::kAllLanes, own, 2);
  }

  // Of those, two each write one channel's entry in a row of the patch's partial sums.
  template <int kRows, class Entry>
  __device__ __forceinline__ void write_partial(const Launch& launch, int row, Entry even,
                                                Entry odd) const {
    const int quarter = threadIdx.x % 4;
    Entry* to =
        static_cast<Entry*>(launch.partial_sums) + (patch_.partial_row() * kRows + row) * kChannels;
    if (has_channels_ && quarter < 2) to[channel + quarter] = quarter ? odd : even;
  }

  int channel, sample;  // The sample is the first of its run.

 private:
  const Patch& patch_;
  bool has_channels_;
};

}  // namespace jaxconv::conv::wgmma
