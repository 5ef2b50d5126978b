// A consumer's lane in the epilogue: two neighbouring channels of a quarter of a patch's columns.
//
// So its parameters take few registers, and a warp writes whole sectors. Each lane works out the
// pixels of every 32nd column, and shuffles pass those on.
#pragma once

#include "conv/dense/wgmma/feed.cuh"

namespace jaxconv::conv::wgmma {

using Pair = cuda::Floats<2>;

// A lane's share of 32 columns.
struct Stretch {
  static constexpr int kColumns = kWarp / 4;

  uint32_t existing;  // a bit for each of the 32 that has a pixel
  int pixels[kColumns];
  Pair values[kColumns];
  const char* fed[2];

  // Of one of the feed's tensors.
  __device__ __forceinline__ Pair read(int tensor, int column) const {
    return cuda::load<2>(reinterpret_cast<const T*>(fed[tensor] + column * Feed::kColumnPitch));
  }
};

class Lane {
 public:
  static constexpr int kChannels = kGroups * kTargetChannels;

  __device__ __forceinline__ explicit Lane(const Patch& patch) : patch_(patch) {
    constexpr int kSamples = kLayout.samples;
    const int own = patch.band * kBand + threadIdx.x % kWarpgroup / 4 * 2;
    channel = patch.group * kTargetChannels + lesser(own, kTargetChannels - 2);
    sample = patch.run * kSamples;
    has_channels_ = kTargetChannels % (kBands * kBand) == 0 || own < kTargetChannels;
  }

  template <bool kIsUnrolled, class Body>
  __device__ __forceinline__ void for_stretches(const Sums& sums, Feed& feed, Body&& body) const {
    constexpr int kColumns = kLayout.tile_columns(), kStretches = ceil_div(kColumns, kWarp),
                  kOfSlot = Feed::kSlotColumns / kWarp, kVectors = Stretch::kColumns / 2;
    const int lane = threadIdx.x % kWarp;
    Stretch s{};
#pragma unroll(kIsUnrolled ? kStretches : 1)
    for (int index = 0; index < kStretches; ++index) {
      const int column = index * kWarp + lane;
      const int own = kColumns % kWarp == 0 || column < kColumns ? patch_.pixel_of(column) : -1;
      s.existing = __ballot_sync(cuda::kAllLanes, own >= 0);
      branch_to<0, kStretches>(index, [&](int constant) {
        auto copy = [](float sum) { return kIsUnrolled ? sum : cuda::pinned(sum); };
#pragma unroll
        for (int i = 0; i < kVectors && (constant * kVectors + i) * kGroupColumns < kColumns; ++i) {
          const float4& from = sums[constant * kVectors + i];
          s.values[2 * i] = {copy(from.x), copy(from.z)};
          s.values[2 * i + 1] = {copy(from.y), copy(from.w)};
        }
      });
#pragma unroll
      for (int i = 0; i < Stretch::kColumns; ++i)
        s.pixels[i] =
            __shfl_sync(cuda::kAllLanes, own, i / 2 * kGroupColumns + i % 2 + lane % 4 * 2);
      for (const char*& first : s.fed) first += Stretch::kColumns * Feed::kColumnPitch;
      if (Feed::kTensors && index % kOfSlot == 0) feed.await_tensors(s.fed);
      body(s);
      if (!Feed::kTensors || ((index + 1) % kOfSlot && index + 1 < kStretches)) continue;
      __syncwarp();
#pragma unroll 1
      for (int held = Feed::kTensors; held; --held) feed.refill(held);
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
