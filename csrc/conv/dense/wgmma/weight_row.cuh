// Reads one target channel's weights from the kernel as the model holds it.
#pragma once

#include "conv/cuda/moments.cuh"
#include "conv/dense/wgmma/stream.cuh"

namespace jaxconv::conv::wgmma {

inline constexpr bool kStandardises = kLayout.standardises();

__device__ __forceinline__ float4* kept_line(const Launch& launch, int band, int row) {
  constexpr int kRowScales = kLayout.row_scales();
  return reinterpret_cast<float4*>(launch.scales + kRowScales) + band * kBand + row;
}

// `band` counts through all instances and groups.
class WeightRow {
 public:
  __device__ __forceinline__ WeightRow(const void* kernel, unsigned band, int row) {
    constexpr int kGroupPitch = kLayout.group_pitch, kTargetPitch = kLayout.target_pitch,
                  kSize = kLayout.kernel_size;
    const int channel = take(band, kBandSets * kBands) * kBand + row, group = take(band, kGroups);
    exists_ = channel < kTargetChannels;
    first_ = static_cast<const Weight*>(kernel) + int64_t(band) * kSize + group * kGroupPitch +
             channel * kTargetPitch;
    instance_ = band, channel_ = group * kTargetChannels + channel;
  }

  // By a whole block, in which kThreads have each of kScaledRows rows. It counts the taps that meet
  // only padding too.
  template <int kThreads>
  __device__ __forceinline__ KernelNorm::Line find_line(const KernelNorm& norm, int row,
                                                        int thread) const {
    struct Shared {
      PartialMoments parts[kThreads][kScaledRows], totals[kScaledRows];
    }& shared = *reinterpret_cast<Shared*>(cuda::dynamic_shared_memory() + kControlBytes);
    shared.parts[thread][row] = moments<kThreads>(thread);
    __syncthreads();
    if (const int own = threadIdx.x / kWarp; own < kScaledRows) {
      const float origin = shared.parts[0][own].centre;
      MomentSums sums;
#pragma unroll
      for (int i = 0; i < kThreads; i += kWarp)
        sums += MomentSums::of(shared.parts[i + threadIdx.x % kWarp][own], origin);
#pragma unroll
      for (int bit = 1; bit < kWarp; bit *= 2) {
        auto other = [&](double mine) { return __shfl_xor_sync(cuda::kAllLanes, mine, bit); };
        sums += {other(sums.deviations), other(sums.squares), other(sums.count)};
      }
      if (threadIdx.x % kWarp == 0) shared.totals[own] = sums.as_part(origin);
    }
    __syncthreads();
    const PartialMoments& all = shared.totals[row];
    return exists_ ? norm.line(all, instance_, channel_) : KernelNorm::Line{};
  }

  // From now on, it gives the weights behind that.
  __device__ __forceinline__ void standardise(KernelNorm::Line line) { line_ = line; }

  // kCount source channels of a slice, from `first` on. What the kernel lacks is zero.
  template <int kCount>
  __device__ __forceinline__ cuda::Packed<Weight, kCount> load(int tap, int slice,
                                                               int first) const {
    constexpr int kTapPitch = kLayout.tap_pitch, kSourcePitch = kLayout.source_pitch;
    const int index = kTaps[tap].index, channel = slice * kSlice + first;
    const Weight* from = first_ + index * kTapPitch + channel * kSourcePitch;
    cuda::Packed<Weight, kCount> found{};
    if (!exists_ || index < 0 || first >= kSlice || channel >= kSourceChannels) return found;
    if constexpr (kSourcePitch == 1) found = cuda::load_packed<kCount>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kSourcePitch != 1) found.element[i] = from[i * kSourcePitch];
      if constexpr (kStandardises) found.element[i] = Weight(line_(float(found.element[i])));
    }
    return found;
  }

  __device__ __forceinline__ Piece load_piece(int unit, int piece) const {
    constexpr int kAtOnce = cuda::kVectorBytes / sizeof(Weight);
    Piece values;
#pragma unroll
    for (int first = 0; first < kPieceChannels; first += kAtOnce) {
      const int channel = channel_at(piece * kPieceChannels + first, kSlice);
      const auto part = cuda::unpack(load<kAtOnce>(unit / kSlices, unit % kSlices, channel));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) values[first + i] = part[i];
    }
    return values;
  }

 private:
  // Of every kThreads-th weight.
  template <int kThreads>
  __device__ __forceinline__ PartialMoments moments(unsigned first) const {
    constexpr unsigned kChannels = kGroups * kTargetChannels, kPitch = kLayout.target_pitch,
                       kCount = kLayout.kernel_size / kChannels;
    constexpr int kAtOnce = lesser(ceil_div(int(kCount), kThreads), 18);
    RunningMoments<1> found;
    for (; exists_ && first < kCount; first += kAtOnce * kThreads) {
      cuda::Floats<1> values[kAtOnce];
      uint32_t inside = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const unsigned index = first + i * kThreads;
        values[i] = {
            float(first_[KernelNorm::offset_of(min(index, kCount - 1), kPitch, kChannels)])};
        inside |= (index < kCount) << i;
      }
      found.add(values, inside), found.centre_on_mean();
    }
    return found.of_channel(0);
  }

  bool exists_;
  int instance_, channel_;
  KernelNorm::Line line_;
  const Weight* first_;
};

}  // namespace jaxconv::conv::wgmma
